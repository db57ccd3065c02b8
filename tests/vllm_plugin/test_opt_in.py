import sys
from types import SimpleNamespace

import pytest

from sofa_kernels import vllm as plugin
from sofa_kernels.vllm.settings import Settings

from .fakes import make_request


@pytest.fixture
def other_vllm(monkeypatch):
    """The EngineArgs of a vLLM that the plugin does not support, after the plugin has loaded."""

    class EngineArgs(SimpleNamespace):
        def create_engine_config(self, usage=None):
            return "stock", usage

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.34.1"))
    monkeypatch.setitem(sys.modules, "vllm.engine.arg_utils", SimpleNamespace(EngineArgs=EngineArgs))
    plugin.register()
    return EngineArgs


def test_without_the_opt_in_any_version_gets_its_own_config(other_vllm):
    assert other_vllm(scheduler_cls="theirs", additional_config={}).create_engine_config(usage=1) == ("stock", 1)
    assert other_vllm().create_engine_config() == ("stock", None)


@pytest.mark.parametrize("opt_in", [plugin.OPT_IN, plugin.SoFA])
def test_another_version_is_named(other_vllm, opt_in):
    with pytest.raises(ImportError, match=r"needs vLLM 0\.33, found 0\.34\.1"):
        other_vllm(scheduler_cls=opt_in).create_engine_config()


def test_every_build_of_the_supported_version_passes():
    for version in ("0.33.0", "0.33.2+cpu", "0.33.1rc1.dev4+g1234"):
        plugin.check_version(version)
    for version in ("0.3.3", "0.330.0", "1.33.0", "dev"):
        with pytest.raises(ImportError):
            plugin.check_version(version)


def test_half_an_opt_in_is_an_error(other_vllm):
    with pytest.raises(ValueError, match="SoFA is off: set scheduler_cls"):
        other_vllm(additional_config={"sofa": {"sigma": 0.25}}).create_engine_config()
    with pytest.raises(RuntimeError, match="VLLM_PLUGINS"):
        plugin.SoFA(vllm_config=None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (0.5, "must be a dict"),
        ({"sigam": 0.5}, "sigam"),
        ({"sigma": 1.5}, "sigma must be in .* got 1.5"),
        ({"sigma": "0.5"}, "sigma must be a number"),
        ({"blend": "mix"}, "blend"),
        ({"backend": "fast"}, "backend"),
    ],
)
def test_bad_settings_are_named(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Settings.from_config({"sofa": given})


def test_a_request_may_bring_its_own_sigma():
    settings = Settings.from_config({"sofa": {"sigma": 1}, "theirs": 3})
    assert Settings.from_config({}).sigma_for(make_request(1)) == 0.5
    assert settings.sigma_for(make_request(1)) == 1
    assert settings.sigma_for(make_request(1, extra_args={"sofa_sigma": 0})) == 0
    with pytest.raises(ValueError, match=r"sofa_sigma .* got nan"):
        settings.sigma_for(make_request(1, extra_args={"sofa_sigma": float("nan")}))
