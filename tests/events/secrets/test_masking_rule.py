"""What the rule takes for a secret in data, commands and text, and what it leaves."""

import gc
import json
import shlex
import time

import pytest

from asyncmon._events.secrets import REDACTED, known, mask, mask_command

SECRET_NAMES = """
    password PASSWORD passwd db_pass pwd PGPASSWORD passphrase secret client_secret clientSecret
    secret_key SECRET_KEY_BASE api_key apiKey APIKey apikey api-keys X-Api-Key OPENAI_API_KEY_2
    wandb_key aws_secret_access_key private_key token hub_token hf_token HF_TOKEN_READ accessToken
    push_to_hub_token use_auth_token mycorp_token redis_cache_pass
    authorization Proxy-Authorization auth basic_auth
    auth_header cookie Set-Cookie credentials jwt
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_a_secret_name_is_one_everywhere(name):
    assert mask({"a": [{name: "pw"}]}) == {"a": [{name: REDACTED}]}
    assert mask([[name, "pw"]]) == [[name, REDACTED]]
    assert mask_command([f"--{name}", "pw", "-x"]) == [f"--{name}", REDACTED, "-x"]
    assert mask({"argv": [f"--{name}", 123456]}) == {"argv": [f"--{name}", REDACTED]}
    for form in (
        "--{}={}",
        "a=b,{}={},c=d",
        "f({}='{}')",
        '{{"{}": "{}"}}',
        "x --{} {} y",
        "{}: {}",
    ):
        assert mask(form.format(name, "pw")) == form.format(name, REDACTED)


@pytest.mark.parametrize(
    ("command", "secret"),
    [
        ("--db postgres://bob:§@db/x", "pw"),
        ("--db postgres://bob:§@db/x", "s/s"),
        ("--db redis://:§@db:6379/0", "p@ss"),
        ("--repo https://§@example.com/a.git", "9f8e7d6c5b4a39281706f5e4"),
        ("--data https://example.com/a?X-Amz-Expires=60&X-Amz-Signature=§&v=2", "ab"),
        ("--data https://example.com/a?sv=2024&sig=§", "a%2Bb"),
        ("--data https://example.com/a?key=§#part", "ab"),
        ("--passwd § --epochs 3", "1234"),
        ("--password § x", "-dash"),
        ("--token § train.py", "pw"),
        ("--auth §", "bob:pw"),
        ("--api-keys § § --port 80", "ab"),
        ("--api-key § § model", "k3Jd8sLq0Zx7Vb2N"),
        ("--header 'Authorization: §'", "Basic Ym9iOnB3"),
        ("-H 'Cookie: §'", "a=b; c=d"),
        ("--env=HF_TOKEN=§", "x"),
        ("--env=HF_TOKEN=§", "(a'b) c"),
        ("--model_args a=b,token=§,c=d", 'a"b]'),
        ("--password=§", "a,b=c"),
        ("--token §", "/c4WPqQHs38CAj"),
        ("--db postgres://bob:§@db/x", "it's"),
        ("--model_args a=b,token=§", "x"),
        ("--model_args token=§,a=b", "x"),
        ("'--password=§'", "a b,c)"),
        ("+db.password=§ lr=3", "x"),
        ("credentials.user=§", "x"),
        ("--key §", "x"),
        ("-hf_token § -use_auth_token -lr 3 -password §", "x"),
        ("--primary_key § --vision_key §", "k3Jd8sLq0Zx7Vb2N"),
        ("""--json '{"a": {"api_key": "§"}, "b": 1}'""", 'x\\"y'),
        ("""--json '{"credentials": §, "b": 1}'""", '{"a": ["}"], "c": "d"}'),
        ("""--json '{"password":§,"b":1}'""", "1234"),
        ("-c 'tool --token § --epochs 3'", "x"),
    ],
)
def test_a_command_loses_its_secret_and_nothing_else(command, secret):
    words = shlex.split(command)
    masked = mask_command([word.replace("§", secret) for word in words])
    assert masked == [word.replace("§", REDACTED) for word in words]
    assert mask_command(masked) == masked


@pytest.mark.parametrize(
    "command",
    [
        "--eos_token '</s>' --metric_key loss --use_cls_token --epochs 3",
        "--use_auth_token --epochs 3 --token -v --use_auth_token True --no-auth data.txt",
        "--iou_token '<iou>' --query_token [Q] --pad_token eos --max_tokens=5 --tokenizer gpt2",
        "--max_token 131072 --yes_token Yes --high_pass butter --a_token .5 --b_pass a/base.yaml",
        "--password_file /run/pw --api_key_env OPENAI_API_KEY --secret-name prod",
        "--model_args pretrained=EleutherAI/pythia-160m,revision=step100000,tokenizer=gpt2",
        "--revision 9f8e7d6c5b4a39281706f5e4d3c2b1a098765432 --cache_key 9f8e7d6c5b4a39281706",
        "postgres://bob@db:5432/x ssh://git@example.com/a.git http://[::1]:80/a@b?page=2",
        "http://example.com:80/@me docker://ubuntu:22.04@sha256:ab --arch sk-resnet50-small",
    ],
)
def test_a_command_without_secrets_stays_whole(command):
    assert mask_command(shlex.split(command)) == shlex.split(command)
    assert mask(command) == command


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("Command '['tool', '--token', '§', '-v']' returned non-zero exit status 1.", "x"),
        ("Command 'tool --token §' died", "x"),
        ("Command 'tool --key §' died", "x"),
        ("Command '['tool', '--api-keys', '§', '§', '--password=§', '-v']' died", "a b"),
        ("Wrong password: § for bob", "swordfish"),
        ("Invalid token: § for bob", "k3Jd8sLq0Zx7Vb2N"),
        ("sent with credentials: § twice", "('bob', 'x')"),
        ("sent with authorization: §", "Basic eDp5"),
        ("try `token=§`.", "x"),
        ("bad header authorization: §", "Token k3Jd8sLq0Zx7Vb2N"),
        ("Invalid token: §", "k3Jd8sLq0Zx7Vb=="),
        ("bad header authorization: §", "Token k3Jd8sLq0Zx7Vb2N, retrying"),
        ("sent cookie: §", "k3Jd8sLq0Zx7Vb2N; Path=/"),
        ("sent cookie: §", "a=1;b=2 k3Jd8sLq0Zx7Vb2N"),
        ("bad credentials: §", "bob,k3Jd8sLq0Zx7Vb2N"),
        ("sent cookie: §", "theme=dark; id=k3Jd8sLq0Zx7Vb2N"),
        ("404 for url: https://discord.com/api/webhooks/§", "1234/" + "aB3" * 9),
        ("404 for url: https://api.telegram.org/§/sendMessage", "bot1234:" + "aB3" * 9),
        ('    |   File "a.py", line 1, in f\n    |     f()\n    | OSError: token=§', "x"),
        ("Settings(user='bob', password='§', port=1)", "a b\\'c"),
        ("Settings(password=§, port=1)", "a(b)c"),
        ("Settings(password=§)", "SecretStr('x')"),
        ("Client(auth=§, port=1)", "('bob', 'x')"),
        ("[(b'authorization', b'§'), (b'host', b'a')]", "Bearer x"),
        ('[["Cookie", "§"], ["Authorization", "§"]]', "x"),
        ("<Headers('Authorization': '§')>", "x"),
        ('\'{\\"password\\": \\"§\\", \\"a\\": 1}\'', "x"),
        ("password=§ port=1", "[a]!b"),
        ('{"password":\n  "§"}', "x"),
        ("invalid_token=§", "x"),
        ("Server=db;Pwd=§;Database=a", "x"),
        ("host=db password=§ port=1", "a,b&c"),
        ("password='§", "cut sho"),
        ("sent Bearer § twice", "abc123xyz"),
        ("rejected: §.", "hf_" + "aB" * 17),
        ("rejected: § twice", "sk-proj-" + "aB3" * 12),
        ("rejected: § twice", "eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.c2ln"),
        ('  File "a.py", line 1, in f\n    login(token="§", user=user)\n', "x"),
        ('  File "a.py", line 1, in f\n    os.environ["HF_TOKEN"] = "§"\n', "x"),
        ('  File "a.py", line 1, in f\n    password: str = "§"\n', "x"),
        ('  File "a.py", line 1, in f\n    os.system("tool --token § a")\n', "x"),
        ('  File "a.py", line 1, in f\n    get(url, auth=§)\n', '("bob", "x")'),
    ],
)
def test_a_text_loses_its_secret_and_nothing_else(text, secret):
    masked = mask(text.replace("§", secret))
    assert masked == text.replace("§", REDACTED)
    assert mask(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        '  File "secrets.py", line 1, in get_token\n    login(token=args.token, key=len)\n',
        '  File "a.py", line 1, in f\n    password = read_password("db")\n    ^^^^^^^^\n',
        '  File "a.py", line 1, in f\n    get(f"{url}?token={token}")\n',
        '  File "a.py", line 1, in f\n    load(\n        token=args.hf_token,\n    )\n',
        "Error in forward pass: CUDA out of memory",
        "NaN in backward pass: encoder.layers.3.attn.q_proj.weight",
        "Error during authorization: connection to 10.0.0.3 timed out",
        "Failed to load credentials: [Errno 2] No such file",
        "Invalid token: 128256; unknown token: 'hello'",
        "failed authorization: user bob may not read 9f8e7d6c5b4a39281706f5e4",
        "cannot open /data/secrets: Permission denied",
        "503 for url: http://auth-service:8080/v1/users/7",
        "Token is required (`token=True`), so pass `token=<your_token>`.",
        "KeyError: 'token'",
        "AuthenticationFailed: Server failed to authenticate the request",
        "jwt.InvalidToken: Signature has expired",
        "NoCredentialsError: Unable to locate credentials",
        "Missing key: encoder.layer.0.weight at auth.py:12",
        "the token is too long, and needs Bearer authentication",
        "Args(hub_token=None, use_auth_token=False, eos_token='</s>', token=5)",
    ],
)
def test_a_text_without_secrets_stays_whole(text):
    assert mask(text) == text


def test_what_is_unset_or_only_names_a_secret_stays():
    data = {"token": None, "auth": False, "password": "", "use_auth_token": "true"}
    data |= {"columns": ["token", "label"]}
    assert mask(data) == data


@pytest.mark.parametrize(
    "template",
    [
        '{"api": {"key": "§", "retries": 3}}',
        '{"tokens": {"hf": "§"}, "keys": {"openai": "§"}}',
        '{"db_pass": {"eu": {"prod": "§"}}, "trigger_token": "§", "object_token": "object"}',
        '{"tokens": {"my_service": "§"}}',
        '{"deploy_keys": {"eu_west": "§"}}',
        '{"keys": {"prod": {"eu": "§"}}}',
        '{"slack_token": {"desc": null, "value": "§"}}',
        '{"env": [{"name": "HF_TOKEN", "value": "§"}, {"name": "LANG", "value": "C"}]}',
    ],
)
def test_a_key_is_judged_together_with_its_section(template):
    data = json.loads(template.replace("§", "k3Jd8sLq0Zx7Vb2N"))
    assert mask(data) == json.loads(template.replace("§", REDACTED))


def test_a_sections_ordinary_settings_stay_readable_elsewhere(monkeypatch):
    monkeypatch.setenv("OAUTH_AUDIENCE", "myproject")
    data = {"rescore_pass": {"lm": "gpt2-large"}, "note": "myproject on keycloak-1 has"}
    data["token_classification"] = {"revision": "9f8e7d6c5b4a39281706f5e4"}
    secret = {"auth": {"provider": "keycloak-1", "hf": "madeup99"}, "quoted": "madeup99"}
    assert mask(data | secret) == data | {"auth": REDACTED, "quoted": REDACTED}


def test_a_value_that_was_masked_is_masked_in_any_text_and_spelling():
    data = {"note": "try a/b c9x", "password": "a/b c9x", "authorization": "Bearer zq81kd"}
    assert mask(data)["note"] == f"try {REDACTED}"
    assert mask("a%2Fb%20c9x, zq81kd, Bearer") == f"{REDACTED}, {REDACTED}, Bearer"


@pytest.mark.parametrize("value", ["1", "admin", "123456", "password", "postgres", "/a/b.json"])
def test_a_short_or_common_value_is_masked_only_under_its_name(value, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", value)
    assert mask({"password": value, "a": value}) == {"password": REDACTED, "a": value}


def test_the_environments_secrets_are_known_also_after_a_change(monkeypatch):
    text = "first-1 second-2 third-3 parallel-4"
    assert mask(text) == text
    monkeypatch.setenv("HF_TOKEN", "first-1")
    monkeypatch.setenv("DATABASE_URL", "postgres://bob:second-2@third-3/x")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "parallel-4")
    assert mask(text) == f"{REDACTED} {REDACTED} third-3 parallel-4"


def test_a_word_that_follows_a_name_in_a_sentence_does_not_become_known():
    mask("the --token argument is wrong; credentials: something")
    assert mask("argument, something") == "argument, something"


def test_the_working_directory_is_no_secret_and_base64_is_no_path(monkeypatch):
    monkeypatch.setenv("PWD", "/A1/b2C3/d4E5/f6G7")
    monkeypatch.setenv("SERVICE_TOKEN", "/Il97OtpEw4plrnCGVoM")
    assert mask("/A1/b2C3/d4E5/f6G7 /Il97OtpEw4plrnCGVoM") == f"/A1/b2C3/d4E5/f6G7 {REDACTED}"


def test_the_tokens_of_many_requests_neither_pile_up_nor_push_out_the_commands():
    mask_command(["--token", "of-the-command"])
    for number in range(2000):
        mask({"authorization": f"request-{number}"})
    assert mask("of-the-command request-1999 request-0") == f"{REDACTED} {REDACTED} request-0"
    assert len(known._passing.known()) <= 128


def test_further_names_count_in_commands_and_text():
    masked = mask({"argv": ["--my-pin", "12"], "text": "my_pin=34"}, also="my_pin".__eq__)
    assert json.dumps(masked).count(REDACTED) == 2


@pytest.mark.parametrize(
    "piece",
    [
        *("a", " ", "\\", "'", "(", "://", "://a:", "://a:b", "a=", "a: ", "a_key=", "a_key='"),
        *("token=", "token=(", "token=1,", "token=,a", "token='", "?sig=", "--token ", "token=(')"),
        *("token=()", "sk-", "eyJ", "Bearer ", "-----BEGIN PRIVATE KEY-----", 'File "', "A1_"),
        *('File "a"\n    token=a(', 'cookie: ="', "token=a;b"),
        *("['-a', ", "['--token', '", "`token=", "a token: ", "/bot1", "/api/webhooks/1"),
    ],
)
def test_time_is_linear_in_the_length_of_a_text(piece):
    def seconds_for(length):
        text = piece * (length // len(piece)) + "\npassword='pw'"
        gc.disable()  # one collection of the test suite's objects takes longer than the search
        try:
            began = time.thread_time()
            [masked] = mask_command([text])
            spent = time.thread_time() - began
        finally:
            gc.enable()
        assert "'pw'" not in masked
        return spent

    # A search that is quadratic would take a thousand times as long.
    assert seconds_for(2**17) < 150 * seconds_for(2**12) + 0.05
