"""No secret reaches a capture, two runs that differ only in one agree, and everyday names stay readable."""

import importlib.util
import json
import random
import re
import shutil
import string
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from made_up_secrets import ALPHABETS, changed, fragments, lines_and_literals, new_key, share_that_leaks
from report_support import program
from support import FIXTURES, capture, compare_json, run, script

import bisect_repro
from bisect_repro.reports.privacy import Scrubber
from bisect_repro.trace import baseline_file
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.secrets.harmless import MASK, masked
from bisect_repro.trace.secrets.scrubber import SecretScrubber

pytestmark = pytest.mark.quick

OLDER = FIXTURES / "captures"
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
    *("Authorization: Basic {s}", 'tracker.login("{s}")', "https://{s}@git.example/model"),
    *('{n} = getenv("T") or "{s}"', '{n} = getenv("T", "{s}")', '{n}=".{s}"', "mysql://bob:12/{s}@db/x"),
    *('os.environ.get("{n}") or "{s}"', "mysql://bob:p/{s}@db/x", "mysql://bob:a@b#?'{s}@db/x"),
]
SURROUNDINGS = ["{}", "{}", "PyTorch's run failed: {}", "x = 1; {}", "first line\n{}\nlast line"]


def new_secret(chance):
    alphabet = chance.choice([string.ascii_letters + string.digits, "0123456789abcdef"])
    return "".join(chance.choices(alphabet, k=chance.randint(40, 64)))


def new_pattern(chance):
    """A text with `{s}` where its secret goes."""
    form = chance.choice(SURROUNDINGS).replace("{}", chance.choice(FORMS))
    return form.replace("{n}", chance.choice(NAMES))


@pytest.mark.parametrize("kind", [SecretScrubber, Scrubber])
def test_a_scrubbed_text_does_not_depend_on_its_secret(kind):
    chance, scrubber = random.Random(0), kind()
    for _ in range(3000):
        pattern = new_pattern(chance)
        first, second = (scrubber.user_text(pattern.format(s=new_secret(chance))) for _ in "ab")

        assert first == second, pattern
        assert scrubber.user_text(first) == first, pattern


@pytest.mark.parametrize(
    ("words", "left"),
    [
        (["--opts", "a=1,api_key=X,b=2"], ["--opts", "a=1,api_key=<redacted>,b=2"]),
        (["--opts", "api_key=X,b=2"], ["--opts", "api_key=<redacted>,b=2"]),
        (["--opts=a=1,password=it's,mine"], ["--opts=a=1,password=<redacted>"]),
        (["--opts", "DB.PASSWORD", "open sesame", "LR", "1"], ["--opts", "DB.PASSWORD", "<redacted>", "LR", "1"]),
        (["--password=a b)", "--password", "123456"], ["--password=<redacted>", "--password", "<redacted>"]),
        (["--db-pw", "hunter", "--lr", "1"], ["--db-pw", "<redacted>", "--lr", "1"]),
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
        'load(name, token=os.environ["HF_TOKEN"], revision="0a1b2c3")',
        "load(name, use_auth_token=True)",
        "API_KEY = args.api_key",
        "def connect(password: str, token: Optional[str] = None):",
        'print("token:", token, f"password={password}")',
        'frame[["password", "strength"]]',
        "--password-file /run/secrets/db --secret-size 1000 HF_TOKEN=$HF_TOKEN",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/service/account.json",
        "runs/sk-learn-baseline-experiment at auth.py:1234",
        'einsum("bhqd,bhkd->bhqk", q, k) + einsum("...ij,...jk->...ik", a, b) + einsum("bqhd, bkhd -> bhqk", q, k)',
        'rearrange(x, "b (h p1) (w p2) c -> b (h w) (p1 p2 c)", p1=16)',
        'print(f"{step:>6d} loss={loss:.4f} {name!r}|{rate:8.2e}\\n", "%5.2f%%" % x, strftime("%Y%m%d-%H%M%S"))',
        "Qwen/Qwen2.5-0.5B mistralai/Mixtral-8x7B-Instruct-v0.1 Qwen/Qwen3-30B-A3B google/vit-base-patch16-224-in21k",
        "openai/clip-vit-large-patch14-336 facebook/wav2vec2-base-960h HalfCheetah-v4 BreakoutNoFrameskip-v4",
        "cuda:0 2.9.0+cu128 torch.float8_e4m3fn :4096:8 1x3x224x224 2024-01-31T12:30:00 lr1e-4_bs32_wd0.01",
        r're.sub(r"^[a-zA-Z0-9_]+\.(\d+)\s*$", "", name), glob("data/**/*.{jpg,png}"), "shard-{000..127}.tar"',
        "<|endoftext|> <|im_start|>user [CLS] <extra_id_0> ##ing",
        "# Lernrate zurücksetzen, Geschwindigkeitsbegrenzung prüfen; 学习率预热; скорость обучения; aprendizaje",
        "https://huggingface.co/datasets/allenai/c4?split=train http://localhost:5000/runs by ann@lab.example",
        "self.branch3x3dbl(ConvBn2d(cv2.cvtColor(x, cv2.COLOR_RGB2GRAY)))",
        "^^^^^^^^^^~~~~~~~~~~^^^^ ################",
    ],
)
def test_everyday_text_stays(text):
    assert SecretScrubber().user_text(text) == text


@pytest.mark.parametrize(
    "form",
    [
        *('password="{s}"', "run --db-pw {s}", 'os.environ.get("HF_TOKEN") or "{s}"', 'token = getenv("T") or "{s}"'),
        *("PGPASSWORD={s} psql", "host=db password={s}.{s}", "password: {s}", "https://ann:{s} {s}@db.example"),
    ],
)
def test_a_plain_word_goes_where_a_name_says_that_it_is_a_secret(form):
    left = SecretScrubber().user_text(form.format(s="swordfish"))
    assert "<redacted>" in left and "swordfish" not in left


def test_no_line_of_the_fixtures_is_changed():
    lines, literals = lines_and_literals(FIXTURES)
    with_secrets = (OLDER / "before-masks.py").read_text()
    assert [text for text in changed(lines + literals) if text not in with_secrets] == []


@pytest.mark.parametrize("library", ["stable_baselines3", "lightning"])
def test_hardly_any_real_code_is_masked(library):
    for texts in lines_and_literals(Path(importlib.util.find_spec(library).origin).parent):
        assert len(changed(texts)) < len(texts) / 500


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ('connect("db", "Ec1x9QmZ7k")  # or Sz1x9QmZ7k.', 'connect("db", "<masked>")  # or <masked>.'),
        ("f(x,'Summer!x9Qm/Z7k#ab',1)", "f(x,'<masked>',1)"),
        ("--run=x9QmZ7kA1b,split=train", "--run=<masked>,split=train"),
        ("/tmp/x9QmZ7kA1b/a/b", "/tmp/<masked>/a/b"),
        ("https://store.example/data?s=x9Qm/Z7kA1b+c&page=2", "https://store.example/data<masked>&page=2"),
        ('{"name":"x9QmZ7kA1b","lr":1}', '{"name":"<masked>","lr":1}'),
    ],
)
def test_a_mask_takes_the_key_and_little_else(text, left):
    assert re.sub(MASK, "<masked>", SecretScrubber().user_text(text)) == left


@pytest.mark.parametrize("password", ["Tr0ub4dor&3", "P@ssw0rd!", "Summer2024!", "Adm1n#2020", "x7Kp9mQ2", "l3tm31n99"])
def test_a_value_with_no_name_must_be_made_of_words(password):
    scrubber = SecretScrubber()
    texts = [*scrubber.command(["-p", password, f"--login={password}"]), scrubber.user_text(f"connect('{password}')")]
    assert [text.count("<masked") for text in texts] == [0, 1, 1, 1]
    assert password[:4] not in "".join(texts)


@pytest.mark.parametrize("value", ["resnet50v2", "GPT2LMHeadModel", "wav2vec2", "recall@10", "Finished!", "20240101"])
def test_a_value_that_is_made_of_words_stays(value):
    assert SecretScrubber().command(["--model", value]) == ["--model", value]


def test_a_mask_is_the_same_everywhere():
    assert masked("x9QmZ7kA1b") == "<masked dcec>"


@pytest.mark.parametrize("alphabet", ALPHABETS)
def test_few_random_keys_pass_as_harmless(alphabet):
    most = {"lower case": 0.07, "all of ASCII": 0.03}.get(alphabet, 0.01)
    assert share_that_leaks(alphabet, 32, tries=500) < most


def test_scrubbing_twice_changes_nothing():
    chance, scrubber = random.Random(2), SecretScrubber()
    words = ["token", "password", "data", "--key", "://", " or ", "a.py", "x", *"\"'=/,:@ ()"]
    for _ in range(5000):
        keys = [new_key(chance, chance.choice(list(ALPHABETS)), chance.randint(4, 24)) for _ in range(4)]
        once = scrubber.user_text("".join(chance.choices(words + keys, k=8)))
        assert scrubber.user_text(once) == once


def test_a_masked_value_that_differs_counts_as_a_plain_one_does():
    def compare(values, result):
        for path, value in zip(("a.h5", "b.h5"), values, strict=True):
            with bisect_repro.capture(path, force=True) as run:
                run.config(revision=value)
                run.step(np.float32(result(value)))
        report = bisect_repro.compare("a.h5", "b.h5")
        return report.verdict, [finding.summary for finding in report.findings]

    for result in (len, lambda _: 1):
        assert compare(["x9QmZ7kA1b", "Ec1x9QmZ7kk"], result) == compare(["main", "other"], result)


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
        older.setattr(SecretScrubber, "note", lambda _, name, value: {} if "scrubbed" in value else value)
        work("old.h5")

    assert b"s3cr3t" in Path("old.h5").read_bytes()
    assert bisect_repro.compare("old.h5", work("new.h5")).verdict == "identical"


def contents_of(*paths):
    """All that some files hold, with bundles and baselines unpacked."""
    contents = []
    for path in map(Path, paths):
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        else:
            contents.append(baseline_file.read_contents(path) if baseline_file.is_baseline(path) else path.read_bytes())
    return b"\n".join(contents).decode(errors="replace")


def all_that_is_written(command, env):
    """Check a command that does not repeat itself, and verify it. Returns all that was printed or stored."""
    outputs = ["--report", "r.md", "--report", "r.html", "--bundle", "b.zip"]
    checked = run("check", "--folder", "ck", *outputs, "--", *command, env=env)
    refused = run("verify", "baseline.h5", "--update", "--", *command, env=env)
    source = next(Path().glob("*.py"))
    source.write_text(f"import numpy; numpy.random.seed(0)\n{source.read_text()}")
    updated = run("verify", "baseline.h5", "--update", "--", *command, env=env)
    source.write_text(source.read_text().replace("seed(0)", "seed(1)"))
    verified = run("verify", "baseline.h5", "--", *command, env=env)
    assert (checked.returncode, updated.returncode, verified.returncode) == (1, 0, 1), checked.stderr + updated.stderr
    printed = "".join(done.stdout + done.stderr for done in (checked, refused, updated, verified))
    return printed + contents_of("r.md", "r.html", "b.zip", "baseline.h5", *Path("ck").rglob("*.h5"))


def test_secrets_with_no_telling_form_are_written_nowhere():
    path = script("""
        import os, bisect_repro, numpy as np
        with bisect_repro.capture() as run:
            run.config(pat=os.environ["GH_PAT"])
            run.record("a", np.ones(3)); url = "mysql://bob:p/Sm1x9QmZ7k@db/x"
            run.record("w", np.random.normal(size=3)); token = os.environ.get("HF_TOKEN") or "Sz1x9QmZ7k"
            run.step()
    """)
    command = [sys.executable, path, "--key", "Ah1x9QmZ7k!#", "--db-pw", "Ag1x9QmZ7k"]

    written = all_that_is_written(command, {"GH_PAT": "Ec1x9QmZ7k"})

    assert 'os.environ.get("HF_TOKEN") or "<redacted>"' in written
    assert "1x9QmZ7k" not in written


# No name here tells of a secret.
PLACES_IN_CODE = [
    "use({key!r})",
    "use('db', [1, {key!r}])",
    "use(dict(a={key!r}))",
    "use()  # {key}",
    "use({url!r})",
    "run.config(setting{number}={key!r})",
    "run.config(nested{number}=dict(a={key!r}))",
    "run.record('given', np.ones(1), inputs=dict(text={key!r}))",
]


def test_keys_of_every_alphabet_are_written_nowhere():
    chance = random.Random(3)
    keys, lines, arguments = [], [], []

    def key_of(alphabet):
        keys.append(new_key(chance, alphabet, chance.choice([24, 32, 40, 64])))
        return keys[-1]

    for alphabet in ALPHABETS:
        for place in PLACES_IN_CODE:
            key = key_of(alphabet)
            code = place.format(key=key, url=f"redis://ann:{key}@cache.example/0", number=len(keys))
            lines.append(f"    run.record('line', np.ones(1)); {code}")
        arguments += ["-x", key_of(alphabet), f"--with={key_of(alphabet)}", f"a=1,b={key_of(alphabet)}"]
    start = ["import bisect_repro, numpy as np", "use = lambda *_: None", "with bisect_repro.capture() as run:"]
    path = script("\n".join([*start, *lines, "    run.step(np.random.normal(size=3))"]))

    written = all_that_is_written([sys.executable, path, *arguments], {"NCCL_ALGO": key_of("base64")})

    assert [key for key in keys if any(fragment in written for fragment in fragments(key, 8))] == []


def test_the_log_of_a_failing_script_is_scrubbed_and_stays_readable():
    path = script("""
        import os, sys
        def connect(*given):
            raise ConnectionError(f"refused {given}")
        connect(sys.argv[2], os.environ["SMTP_PASSWORD"], "Ec1x9QmZ7k", 5432)
    """)

    done = run("check", "--", sys.executable, path, "--db-pw", "hunter", env={"SMTP_PASSWORD": "swordfish"})

    shown = re.sub(MASK, "<masked>", done.stderr)
    assert 'train.py", line 4, in connect' in shown and 'raise ConnectionError(f"refused {given}")' in shown
    assert "ConnectionError: refused ('<redacted>', '<redacted>', '<masked>', 5432)" in shown
    assert "1x9QmZ7k" not in shown


def older_program():
    """The command that release 0.1.0 recorded in before-masks.h5 and before-masks-baseline.h5."""
    shutil.copy(OLDER / "before-masks.py", "train.py")
    return [sys.executable, "train.py", "--db-pw", "hunter", "--run", "Ah1x9QmZ7k!#", f"ghp_{'Ag1x9QmZ7k' * 3}"]


def test_a_capture_from_before_masks_agrees_with_a_new_one_and_leaks_nothing():
    older = OLDER / "before-masks.h5"
    capture("same.h5", *older_program())
    capture("other.h5", *older_program(), env={"REVISION": "Zz1x9QmZ7k"})

    status, same = compare_json(older, "same.h5")
    assert status == 0 and same["runs"][0]["command"][1:] == same["runs"][1]["command"][1:]
    _, other = compare_json(older, "other.h5", "--bundle", "b.zip")
    # `data` is a path in the folder of each run.
    assert [finding["summary"] for finding in other["findings"]] == ["the runs differ in data and revision"]
    assert "1x9QmZ7k" in contents_of(older) and not re.search("1x9QmZ7k|hunter", contents_of("b.zip"))


def test_a_baseline_from_before_masks_still_holds_and_leaks_nothing():
    shutil.copy(OLDER / "before-masks-baseline.h5", "baseline.h5")
    verify = ["verify", "baseline.h5", "--bundle", "b.zip", "--", *older_program()]

    assert run(*verify).returncode == 0
    other = run(*verify, env={"REVISION": "Zz1x9QmZ7k"})
    assert "the runs differ in revision" in other.stdout and "Edited since" not in other.stdout
    assert "1x9QmZ7k" in contents_of("baseline.h5") and not re.search("1x9QmZ7k|hunter", contents_of("b.zip"))

    assert run("verify", "baseline.h5", "--update", "--", *older_program()).returncode == 0
    assert "1x9QmZ7k" not in contents_of("baseline.h5")
