"""vLLM's scheduler, keeping each request's images in one step and telling the workers which requests SoFA changes."""

from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from .images import Images, find_images, salted_hasher
from .paged import Chunk
from .settings import Settings

logger = init_logger("vllm.sofa_kernels")


class SofaScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = Settings.from_config(self.vllm_config.additional_config)
        self._images: dict[str, Images] = {}
        self._refused: dict[str, str] = {}
        self._stalled: set[str] = set()  # requests whose images have failed to fit a step
        self._overdue: Request | None = None  # the first to do so again, in the latest step
        self._gave_way = False

        # vLLM derives both encoder budgets from max_num_batched_tokens, and never makes them smaller.
        limits = ("max_num_batched_tokens", "max_num_scheduled_tokens", "long_prefill_token_threshold")
        self._limits = {name: limit for name in limits if (limit := getattr(self.scheduler_config, name))}

    # ---- Admission

    def add_request(self, request: Request) -> None:
        try:
            if images := find_images(request, self._settings.sigma_for(request)):
                images.check_fits(self._limits)
                self._images[request.request_id] = images
                if request._block_hasher is not None:
                    request._block_hasher = salted_hasher(request._block_hasher, request, images, self.hash_block_size)
                    del request.block_hashes[images.start // self.hash_block_size :]
                    request.update_block_hashes()
        except (TypeError, ValueError) as error:
            logger.error("Request %s failed: %s", request.request_id, error)
            self._refused[request.request_id] = str(error)
        super().add_request(request)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        return request.request_id not in self._refused and super()._handle_blocked_waiting_request(request)

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        if not self._refused:
            return super().update_from_output(*args, **kwargs)
        refused, self._refused = self._refused, {}
        for request_id, message in refused.items():
            # vLLM's one way to fail a single request with a message, which `vllm serve` returns as a 400.
            self.grammar_compile_error_reqs[request_id] = RequestError("validation_error", message)
        by_client = super().update_from_output(*args, **kwargs)
        for outputs in by_client.values():
            for output in outputs.outputs:
                if output.error is not None and output.request_id in refused:
                    output.stop_reason = refused[output.request_id]  # `vllm.LLM` drops `error`
        return by_client

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._images.pop(request.request_id, None)
        self._refused.pop(request.request_id, None)
        self._stalled.discard(request.request_id)
        if request is self._overdue:
            self._overdue = None
        return super()._free_request(request, *args, **kwargs)

    # ---- One step

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if not self._images:
            return super().schedule(*args, **kwargs)
        self._give_way_to_overdue()
        admission_limit: int = self.max_num_active_reqs
        output = super().schedule(*args, **kwargs)
        self.max_num_active_reqs: int = admission_limit

        chunks = []
        for request_id in self._images.keys() & output.num_scheduled_tokens.keys():
            images, end = self._images[request_id], self.requests[request_id].num_computed_tokens
            start = end - output.num_scheduled_tokens[request_id]
            if images.looks_ahead(start, end):
                self._stalled.discard(request_id)
                chunks.append(Chunk(images, start, end, self.kv_cache_manager.get_block_ids(request_id)))
        if chunks:
            output.sofa_chunks = chunks
            self._overdue = None  # the queue is moving, so nobody needs to give way
        return output

    def _try_schedule_encoder_inputs(
        self, request: Request, start: int, offered: int, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """vLLM's last word on how many tokens a request with images computes in this step."""
        stock = super()._try_schedule_encoder_inputs
        images = self._images.get(request.request_id)
        if images is None:
            return stock(request, start, offered, *args, **kwargs)

        result = stock(request, start, images.chunk_length(start, offered), *args, **kwargs)
        granted, allowed = result[1], images.chunk_length(start, result[1])
        if allowed < granted:
            # The encoder has no room for every image. Let go of those that the attempt has pinned in its cache, or two
            # such requests could wait for each other for ever.
            self.encoder_cache_manager.free(request)
            result = stock(request, start, allowed, *args, **kwargs)
        if allowed == 0 and images.looks_ahead(start, start + 1):
            self._note_stall(request)
        return result

    # ---- No starvation: a steady stream of small requests could keep every step too full for a large one

    def _note_stall(self, request: Request) -> None:
        if request.request_id in self._stalled:
            self._overdue = self._overdue or request
            self.max_num_active_reqs = 0  # nobody else is admitted in this step
        self._stalled.add(request.request_id)

    def _give_way_to_overdue(self) -> None:
        """Make the others sit out this step. Never twice in a row: they may hold memory that it is waiting for."""
        overdue, self._overdue = self._overdue, None
        self._gave_way = overdue is not None and not self._gave_way
        if self._gave_way:
            next_step = self.current_step + 2  # `schedule` has yet to count this one
            for request in self.running:
                if request is not overdue:
                    request.next_decode_eligible_step = max(request.next_decode_eligible_step, next_step)


class AsyncSofaScheduler(SofaScheduler, AsyncScheduler):
    pass
