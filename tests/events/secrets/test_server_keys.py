"""Where `$OPENAI_API_KEY` may go, and how a URL is named. Nothing here opens a connection."""

import pytest

pytest.importorskip("aiohttp")
pytest.importorskip("typer")

from asyncmon.bench import HttpTarget
from asyncmon.cli._bench.servers import is_home_of_key


@pytest.mark.parametrize(
    ("url", "base_url", "is_sent"),
    [
        ("https://api.openai.com/v1", None, True),
        ("HTTPS://API.OpenAI.com:443", "http://localhost:8000", True),
        ("http://localhost:8000", "http://localhost:8000/v1", True),
        ("http://api.openai.com/v1", None, False),
        ("https://api.openai.com:8443", None, False),
        ("https://api.openai.com.example.com", None, False),
        ("https://api.openai.com@example.com", None, False),
        ("https://example.com/api.openai.com", None, False),
        ("http://example.com", "https://example.com", False),
        ("http://localhost:9000", "http://localhost:8000", False),
        ("http://localhost:8000", "", False),
        ("http://[bad", "http://[bad", False),
    ],
)
def test_the_key_goes_only_to_the_server_that_it_is_for(url, base_url, is_sent):
    assert is_home_of_key(url, base_url) is is_sent


@pytest.mark.parametrize(
    ("path", "token"),
    [
        ("/§/v1", "sk-not-a-real-key"),
        ("/§/getMe", "bot123456:AAH-x9Kq"),
        ("/hooks/§", "3f2b8c1e-9d4a-4b6f-8e2d-7a1c5f9b0e3d"),
        ("/§/v1", "XqPzLmWvRtYbNcKdJhGf"),
        ("/token/§/v1", "swordfish"),
    ],
)
def test_a_token_in_the_path_is_not_in_the_name(path, token):
    url = f"http://localhost{path}"
    assert HttpTarget(url.replace("§", token)).__name__ == url.replace("§", "***")


@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/v1beta/models/resnet50:predict",
        "/v2/models/Llama-3.1-8B-Instruct/infer",
        "/openai/deployments/gpt-4o/",
        "/auth/login",
        "/oauth/token",
        "/hf-inference/txt2img/yolov8n/wav2vec2/resnet50v2/all-MiniLM-L6-v2/token-count",
        "/users/42/getProfile",
    ],
)
def test_an_ordinary_path_stays_in_the_name(path):
    assert HttpTarget(f"http://localhost{path}").__name__ == f"http://localhost{path}"
