import pytest

from tests.tasks.ocr.scripted import scripted


@pytest.fixture
def read(handler, tiny):
    """read(file, *answers, **options) is the reply when the model gives these answers. Its jobs are kept."""

    def read(file, *answers, doctags=False, regions=None, **options):
        ocr = handler("glm_ocr", **{} if regions is None else {"layout_model": str(tiny("pp_doclayout_v3"))})
        with scripted(ocr._service, *answers, doctags=doctags, regions=regions or ()) as read.jobs:
            return ocr({"image": file, **options})[0]

    return read
