from tests.cpu_attention.conftest import level, set_threads

__all__ = ["level", "set_threads"]
