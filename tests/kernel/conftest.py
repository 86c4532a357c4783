import pytest

from jaxfilter.kernel import cpu, routes


@pytest.fixture(autouse=True)
def any_functions(default_promotions):
    """The functions to be fused broadcast and mix types on purpose."""


@pytest.fixture(params=["unrolled", "rolled"])
def form(request, monkeypatch):
    """Run the test with each form of kernel that a CPU has, whatever the size of the function."""
    monkeypatch.setattr(cpu, "_repays_unrolling", lambda *_, **__: request.param == "unrolled")
    routes._compiled_in.cache_clear()
    yield request.param
    routes._compiled_in.cache_clear()
