import openai
import pytest

import lowvram
from lowvram.serving.engine import Engine
from tests.support.talking import save_speller, serving


@pytest.fixture(scope="package")
def speller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speller")
    tokenizer = save_speller(folder)
    return lowvram.load(folder, precision="none", context=1024, batch=2, max_memory={"cpu": "4GiB"}), tokenizer


@pytest.fixture(scope="package")
def engine(speller):
    return Engine(*speller)


@pytest.fixture(scope="package")
def url(engine):
    with serving(engine) as url:
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client
