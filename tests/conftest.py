import pytest

from tests.project import project, torch_project, unchecked_project  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=("cpu", "cuda"), help="where the gate's cases run")
    parser.addoption("--download", action="store_true", help="also run the tests that download models")


def pytest_configure(config):
    if config.getoption("--device") == "cuda":
        import torch

        if not torch.cuda.is_available():
            try:
                torch.cuda.init()
            except (AssertionError, RuntimeError) as error:
                raise pytest.UsageError(f"--device cuda was given, but torch cannot use CUDA: {error}") from None
            raise pytest.UsageError("--device cuda was given, but torch finds no CUDA device")
    if workers := getattr(config, "workerinput", {}).get("workercount"):
        import torch

        torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def pytest_itemcollected(item):
    if "golden" in item.fixturenames:
        item.add_marker("golden")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.getoption("--device") != "cuda":
        pytest.skip(f"NOT RUN: {item.name} needs --device cuda")
    if item.get_closest_marker("download") and not item.config.getoption("--download"):
        pytest.skip(f"NOT RUN: {item.name} needs --download")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def sample_of(tmp_path_factory):
    """A small sample of one of `tests.media.modes`."""
    from cosmos_ref import Sample
    from tests.media import modes

    fields = modes(tmp_path_factory.mktemp("media"))
    return lambda mode, **changes: Sample(**fields[mode] | changes)
