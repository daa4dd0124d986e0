import multiprocessing
import os

import pytest

from tests.helpers.harness import Lab

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # read as the test modules import the libraries


@pytest.fixture(scope="session", autouse=True)
def libraries(tmp_path_factory, request):
    """Keeps the libraries off the network and out of the home folder, and writes the streams' files."""
    folder = tmp_path_factory.mktemp("libraries")
    os.environ.update(
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        HF_HOME=str(folder / "hf"),
        LITDATA_DISABLE_VERSION_CHECK="1",
        LITDATA_CACHE_DIR=str(folder / "litdata"),
        STREAM_FILES=str(folder),
    )
    if all(item.path.name == "test_trainers.py" for item in request.session.items):
        multiprocessing.set_forkserver_preload(["tests.conformance.warm_trainers"])
        return
    multiprocessing.set_forkserver_preload(["tests.conformance.warm"])
    with Lab(folder) as lab:
        lab.python("-m", "tests.conformance.streams").wait(expect=0)
