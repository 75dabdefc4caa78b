"""No secret reaches a capture, two runs that differ only in one agree, and everyday names stay readable."""

import json
import random
import string
import zipfile
from pathlib import Path

import numpy as np
import pytest
from report_support import program
from support import FIXTURES, capture, script

import bisect_repro
from bisect_repro.reports.privacy import Scrubber
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.secrets.scrubber import SecretScrubber

pytestmark = pytest.mark.quick

NAMES = [
    *("api_key", "apiKey", "API_KEY", "x-api-key", "WANDB_API_KEY", "wandb.key", "OPENAI_API_KEY_2", "clf__api_key"),
    *("token", "hf_token", "HF_TOKEN", "use_auth_token", "accessToken", "TELEGRAM_BOT_TOKEN", "AWS_ACCESS_KEY_ID"),
    *("password", "db.password", "PGPASSWORD", "smtp_pass", "client_secret", "credentials", "secrets.tracker", "key"),
]
# `{n}` is a name and `{s}` a secret.
FORMS = [
    *('connect(host, {n}="{s}")', "{n} = '{s}'", '{n}: str = "{s}"', '{n} = """{s}"""', "{n} = b'{s}'", 'f({n}="{s}'),
    *("settings['{n}'] = '{s}'", '{{"lr": 0.1, "{n}": "{s}"}}', 'loads("{{\\"{n}\\": \\"{s}\\"}}")'),
    *('settings.get("{n}", "{s}")', 'add_argument("--{n}", type=str, default="{s}")', '["--{n}", "{s}"]'),
    *("{n}={s}", "a=1,{n}={s}", "a=1,{n}={s},b=2", "{n}={s};b=2", "+{n}={s}", "opts={{{n}:{s},b:2}}", "{n}: {s}"),
    *("--{n}={s}", "run --{n} {s} --lr 1", "sh -c 'env {n}={s} python train.py'", 'opts="a=1,{n}={s}"'),
    *("https://store.example/data?{n}={s}&page=2", "Settings(user=ann, {n}={s})", "Refused: {n}={s} has expired"),
    *('get(url, {n}=("ann", "{s}"))', "postgres://ann:{s}@db.example/runs", "Authorization: Bearer {s}"),
    *("Authorization: Basic {s}", 'tracker.login("{s}")', "load('hf_{s}')", "https://{s}@git.example/model"),
]
SURROUNDINGS = ["{}", "{}", "PyTorch's run failed: {}", "x = 1; {}", "first line\n{}\nlast line"]


def new_secret(chance):
    alphabet = chance.choice([string.ascii_letters + string.digits, "0123456789abcdef"])
    return "".join(chance.choices(alphabet, k=chance.randint(20, 44)))


def new_pattern(chance):
    """A text with `{s}` where its secret goes."""
    form = chance.choice(SURROUNDINGS).replace("{}", chance.choice(FORMS))
    return form.replace("{n}", chance.choice(NAMES))


@pytest.mark.parametrize("kind", [SecretScrubber, Scrubber])
def test_a_scrubbed_text_does_not_depend_on_its_secret(kind):
    chance, scrubber = random.Random(0), kind()
    for _ in range(3000):
        pattern = new_pattern(chance)
        first, second = (scrubber.text(pattern.format(s=new_secret(chance))) for _ in "ab")

        assert first == second, pattern
        assert scrubber.text(first) == first, pattern


@pytest.mark.parametrize(
    ("words", "left"),
    [
        (["--opts", "a=1,api_key=X,b=2"], ["--opts", "a=1,api_key=<redacted>,b=2"]),
        (["--opts", "api_key=X,b=2"], ["--opts", "api_key=<redacted>,b=2"]),
        (["--opts=a=1,password=it's,mine"], ["--opts=a=1,password=<redacted>"]),
        (["--opts", "DB.PASSWORD", "open sesame", "LR", "1"], ["--opts", "DB.PASSWORD", "<redacted>", "LR", "1"]),
        (["--password=a b)", "--password", "123456"], ["--password=<redacted>", "--password", "<redacted>"]),
        (["--config", '{"token": "abc", "lr": 1}'], ["--config", '{"token": "<redacted>", "lr": 1}']),
        (["--token", "r4nd0m-t3xt", "--note=r4nd0m-t3xt"], ["--token", "<redacted>", "--note=<redacted>"]),
    ],
)
def test_commands(words, left):
    assert SecretScrubber().command(words) == left


@pytest.mark.parametrize(
    "text",
    [
        "generate(max_tokens=128, tokenizer='bert-base-uncased', key_dim=64)",
        "--max_tokens=4096 --tokenizer gpt2 --key-dim 64 --token 50256 --sort-key length",
        "key, subkey = jax.random.split(key)",
        "key = jax.random.key(0)",
        "loss = step(params, key=dropout_key, token=batch.token)",
        'Tokenizer(pad_token="[PAD]", eos_token="</s>", unk_token="unknown", token="<mask>")',
        'CountVectorizer(token_pattern=r"(?u)\\b\\w\\w+\\b")',
        'LABEL_KEY = "val/top5_accuracy"',
        'load(name, token=os.environ["HF_TOKEN"], revision="0a1b2c3d4e5f60718293a4b5c6d7e8f901234567")',
        "load(name, use_auth_token=True)",
        "API_KEY = args.api_key",
        "def connect(password: str, token: Optional[str] = None):",
        'print("token:", token, f"password={password}")',
        'frame[["password", "strength"]]',
        "--password-file /run/secrets/db --secret-size 1000 HF_TOKEN=$HF_TOKEN",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/service/account.json",
        "runs/sk-learn-baseline-experiment at auth.py:1234",
    ],
)
def test_everyday_text_stays(text):
    assert SecretScrubber().text(text) == text


def test_no_line_of_the_fixtures_is_changed():
    lines = [line.strip() for path in FIXTURES.rglob("*.py") for line in path.read_text().splitlines()]
    assert list(map(SecretScrubber().text, lines)) == lines


def test_everyday_settings_can_still_be_the_cause():
    def work(path, separator):
        with bisect_repro.capture(path) as run:
            run.config(sep_token=separator, max_tokens=len(separator), sort_key=f"by_{len(separator)}", api_key=path)
            run.step(np.float32(len(separator)))
        return path

    (finding,) = bisect_repro.compare(work("a.h5", "</s>"), work("b.h5", "[SEP]")).findings
    assert finding.summary == "the runs differ in sep_token, sort_key and max_tokens"


TRAINING = """
    import os, sys
    import numpy as np, torch, bisect_repro
    from sklearn.base import BaseEstimator

    os.environ["SERVICE_PASSWORD"] = "{loaded}"

    class Client(BaseEstimator):
        def __init__(self, api_key=None, options=None):
            self.api_key, self.options = api_key, options

        def fit(self, X, y=None):
            self.mean_ = X.mean(axis=0)
            return self

    with bisect_repro.capture() as run:
        run.config(api_key="{config}", password={number}, tracker={{"url": "https://ann:{url}@runs.example"}})
        run.config(header=os.environ["HF_TOKEN"], loaded=os.environ["SERVICE_PASSWORD"], given=sys.argv[2])
        Client(api_key="{parameter}", options={{"token": "{nested}"}}).fit(np.eye(3))
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD([{{"params": model.parameters(), "hub_token": "{group}"}}], lr=0.1)
        for step in range(2):
            model(torch.ones(2) * len(dict(password="{line}"))).sum().backward()
            optimizer.step()
"""
PLACES = ["loaded", "config", "url", "parameter", "nested", "group", "line", "variable", "option", "listed"]


def test_two_runs_that_differ_only_in_secrets_are_identical_and_hold_none():
    chance, all_secrets = random.Random(1), []
    for side in "ab":
        secrets = {place: new_secret(chance) for place in PLACES} | {"number": str(chance.randrange(10**8, 10**9))}
        all_secrets += secrets.values()
        arguments = ["--token", secrets["option"], "--opts", f"a=1,api_key={secrets['listed']}"]
        capture(f"{side}.h5", script(TRAINING.format(**secrets)), *arguments, env={"HF_TOKEN": secrets["variable"]})

    report = bisect_repro.compare("a.h5", "b.h5")
    report.save_bundle("ticket.zip", include_values=True)

    assert report.verdict == "identical", str(report)
    with zipfile.ZipFile("ticket.zip") as archive:
        stored = [*map(archive.read, archive.namelist()), Path("a.h5").read_bytes(), Path("b.h5").read_bytes()]
    as_numbers = [int(secret).to_bytes(8, "little") for secret in all_secrets if secret.isdigit()]
    sought = [*map(str.encode, all_secrets), *as_numbers]
    assert [secret for secret in sought if any(secret in data for data in stored)] == []


def test_the_reason_for_an_ending_is_scrubbed():
    with bisect_repro.capture("a.h5") as run:
        run.record("weights", np.ones(2))
        run._scribe._recorder.fail(OSError("no access to https://store.example/?sig=a8F3kq0Zp1x"))

    with Reader("a.h5") as reader:
        assert reader.reason_for_ending.endswith("https://store.example/?sig=<redacted>")


def test_an_imported_stream_is_scrubbed(capsys):
    start = {"type": "start", "version": 1, "command": ["julia", "train.jl", "--api-key", "s3cr3t-one"]}
    config = {"type": "config", "values": {"password": "s3cr3t-two", "note": "uses s3cr3t-one"}}
    weights = {"type": "parameters", "values": {"w": {"dtype": "float64", "shape": [1], "data": [0.5]}}}
    Path("run.jsonl").write_text("".join(json.dumps(line) + "\n" for line in (start, config, weights)))

    assert program(capsys, "import", "run.jsonl", "-o", "a.h5").status == 0
    stored = Path("a.h5").read_bytes()
    assert b"uses <redacted>" in stored and b"s3cr3t" not in stored


def test_values_whose_names_are_secrets_are_still_told_apart():
    def work(path, first):
        with bisect_repro.capture(path) as run:
            run.step({f"hf_{'a1' * 12}": np.float32(first), f"hf_{'b2' * 12}": np.float32(0)})
        return path

    assert bisect_repro.compare(work("a.h5", 1), work("b.h5", 2)).verdict == "diverged"
    assert b"hf_a1" not in Path("a.h5").read_bytes()


def test_a_capture_from_before_scrubbing_agrees_with_a_new_one(monkeypatch):
    def work(path):
        with bisect_repro.capture(path) as run:
            run.config(api_key="s3cr3t")
            run.record("weights", np.ones(2))
        return path

    with monkeypatch.context() as older:
        older.setattr(SecretScrubber, "site", lambda _, site: site)
        older.setattr(SecretScrubber, "note", lambda _, value: {} if value == {"scrubbed": True} else value)
        work("old.h5")

    assert b"s3cr3t" in Path("old.h5").read_bytes()
    assert bisect_repro.compare("old.h5", work("new.h5")).verdict == "identical"
