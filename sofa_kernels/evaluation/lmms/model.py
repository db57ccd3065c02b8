"""Any transformers vision-language model, under SoFA and VDD, as an lmms-eval model."""

import itertools
import json
from typing import Any, NoReturn

from accelerate import Accelerator
from lmms_eval.api.model import lmms
from tqdm.auto import tqdm

from ... import hf
from ...checks import check_integer, check_number
from ..decoding import Contrast
from ..runner import batched
from .chats import chat_for

_PASSED_ON = ("max_new_tokens", "min_new_tokens", "num_beams", "repetition_penalty", "length_penalty")


class SofaKernels(lmms):
    """The keywords are `--model_args`. `sigma=0,vdd=false` is the stock model; docs/evaluation.md lists the rest."""

    is_simple = False

    def __init__(
        self,
        pretrained: str = hf.DEFAULT_MODEL,
        sigma: float = 0.5,
        vdd: bool = False,
        shots: int = 0,
        shot_answer: str | None = None,
        shot_seed: int = 0,
        processor_options: str = "{}",
        dtype: str | None = None,
        device: str | None = None,
        batch_size: int | str = 1,
        **vdd_options: Any,
    ) -> None:
        super().__init__()
        if unknown := vdd_options.keys() - vars(Contrast()).keys():
            raise TypeError(f"unknown model arguments: {sorted(unknown)}")
        if not isinstance(vdd, bool) or (vdd_options and not vdd):
            raise ValueError(f"to use VDD, write vdd=true,reference=NAME; got { ({'vdd': vdd} | vdd_options) }")
        contrast = Contrast(**vdd_options)
        self.batch_size = int(batch_size) if str(batch_size).isdigit() else batch_size
        check_integer("batch_size", self.batch_size, 1)
        check_integer("shots", shots, 0)
        check_number("sigma", sigma, 0, 1)
        self._shots = shots, shot_answer, shot_seed
        self._processor_options = json.loads(processor_options)

        self.accelerator = Accelerator()
        self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        self.model, self.processor = hf.load_model(
            pretrained, self.accelerator.device if self._world_size > 1 else device, dtype
        )
        self.device = self.model.device
        if sigma:
            hf.enable_sofa(self.model, sigma, processor=self.processor)
        if vdd:
            hf.enable_vdd(self.model, processor=self.processor, **vars(contrast))

    def generate_until(self, requests: list[Any]) -> list[str]:
        replies = []
        with tqdm(total=len(requests), desc="sofa_kernels", disable=self.rank != 0) as progress:
            for options, group in itertools.groupby((request.args for request in requests), key=lambda args: args[2]):
                for batch in batched(group, int(self.batch_size)):
                    chats = [
                        chat_for(to_messages.__self__, split, doc_id, *self._shots)
                        for _, to_messages, _, doc_id, _, split in batch
                    ]
                    replies += self._generate(chats, options)
                    progress.update(len(batch))
        return replies

    def _generate(self, chats: list[Any], options: dict[str, Any]) -> list[str]:
        inputs = self.processor.apply_chat_template(
            chats,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, **self._processor_options},
        ).to(self.device, dtype=self.model.dtype)
        settings = {"max_new_tokens": 1024} | {n: options[n] for n in _PASSED_ON if options.get(n) is not None}
        temperature = options.get("temperature")
        settings["do_sample"] = bool(options.get("do_sample")) if temperature is None else temperature > 0
        if settings["do_sample"]:
            settings |= {n: options[n] for n in ("temperature", "top_p", "top_k") if options.get(n) is not None}
        tokens = self.model.generate(**inputs, **settings, pad_token_id=self.processor.tokenizer.pad_token_id)
        replies = self.processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        until = options.get("until") or []
        # A blank line is the stop that lmms-eval fills in when a task names none. It would cut long answers short.
        for stop in filter(lambda stop: stop not in ("", "\n\n"), [until] if isinstance(until, str) else until):
            replies = [reply.partition(stop)[0] for reply in replies]
        return [reply.strip() for reply in replies]

    def loglikelihood(self, requests: list[Any]) -> NoReturn:
        raise NotImplementedError("the sofa_kernels model runs tasks with output_type generate_until only")

    generate_until_multi_round = loglikelihood
