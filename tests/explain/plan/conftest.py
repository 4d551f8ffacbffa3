import importlib

import pytest


@pytest.fixture(params=["keras", "tf_keras"], scope="module")
def keras(request):
    return importlib.import_module(request.param)
