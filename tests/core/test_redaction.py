"""Secrets go, and what only resembles one stays."""

import pytest

from errdiag._core.failure import Failure, Location
from errdiag._core.redaction import redact, redacted
from errdiag._core.text import clip

SECRET = "MadeUp0123456789xyz"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("for url: https://h.invalid/a.jpg?X-Amz-Signature=%s&a=1.", "https://h.invalid/a.jpg?<"),
        ("GET 'https://h.invalid/a?%s' failed", "'https://h.invalid/a?<redacted>' failed"),
        ("Max retries exceeded with url: /a.jpg?sig=%s (Caused by", "/a.jpg?<redacted> (Caused"),
        ("postgresql://me:%s@db.invalid/x", "postgresql://<redacted>@db.invalid/x"),
        ("redis://:%s@db.invalid:6379", "redis://<redacted>@db.invalid:6379"),
        ("s3://key:a/b+%s@bucket/x", "s3://<redacted>@bucket/x"),
        ("ftp://me:p@%s@h.invalid/x", "ftp://<redacted>@h.invalid/x"),
        ("ftp://me:p@ss/%s@h.invalid/x", "ftp://<redacted>@h.invalid/x"),
        ("https://%s@h.invalid/r.git", "https://<redacted>@h.invalid/r.git"),
        ("+ export HF_TOKEN=%s", "HF_TOKEN=<redacted>"),
        ("AWS_SECRET_ACCESS_KEY=%s python", "KEY=<redacted> python"),
        ("OPENAI_KEY=%s", "OPENAI_KEY=<redacted>"),
        ("train.py --hub_token %s --lr 3e-4", "--hub_token <redacted> --lr 3e-4"),
        ("train.py --wandb-api-key=%s", "--wandb-api-key=<redacted>"),
        ("Command '['train', '--token', '%s']' failed", "'--token', '<redacted>']"),
        ("Namespace(lr=0.1, hf_token='%s', seed=1)", "hf_token='<redacted>', seed=1"),
        ('{"apiKey": "%s", "n": 1}', '{"apiKey": "<redacted>", "n": 1}'),
        ('{\\"password\\": \\"%s\\"}', '\\"<redacted>\\"}'),
        ("logger.wandb.api_key=%s", "api_key=<redacted>"),
        ("  hf_token: %s", "hf_token: <redacted>"),
        ("os.environ['HF_TOKEN'] = '%s'", "= '<redacted>'"),
        ("{'Authorization': 'Bearer %s'}", "Bearer <redacted>"),
        ("Authorization: Basic %s", "Basic <redacted>"),
        ("AccountName=me;AccountKey=%s==;Suffix=x", "AccountKey=<redacted>;Suffix=x"),
        ("host=db password=%s user=me", "password=<redacted> user=me"),
    ],
)
def test_a_secret_gives_way_to_a_placeholder(text, expected):
    safe = redact(text % SECRET)
    assert SECRET not in safe
    assert expected in safe
    assert redact(safe) == safe


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512 TOKENIZERS_PARALLELISM=false use_auth_token=True",
        "max_new_tokens=100000000 tokenizer=bert-base-uncased token_budget=3000000000",
        "pad_token='<|endoftext|>' eos_token=endoftext1 token_type_ids=tensor([0",
        "token_file=/data/tokens.bin key=shard-000123/sample_77 author=somebody_else",
        "PWD=/home/me/project SSH_AUTH_SOCK=/run/agent/sock",
        "GOOGLE_APPLICATION_CREDENTIALS=/keys/account.json",
        "unexpected token: something, and then token: ConnectionError(104)",
        "login(token=args.hf_token, api_key=os.environ['KEY'], password=password)",
        "hf://datasets/me/set@main/a.parquet abfss://box@account.invalid/a",
        "http://localhost:8080/users/me@example.invalid",
        "s3://bucket/shard-?.tar is missing. Is it there?",
        "export HF_TOKEN=$HF_TOKEN_OF_MINE; run --use_auth_token --output_dir x",
        "KeyError: ('token', 'sequence_length')",
    ],
)
def test_text_that_only_resembles_a_secret_stays(text):
    assert redact(text) == text


def test_the_value_of_a_secret_variable_goes_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "a/b " + SECRET)
    monkeypatch.setenv("DB_PASSWORD", "short")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false and long enough")
    text = f"a/b {SECRET}, a%2Fb%20{SECRET}, short, false and long enough"
    assert redact(text) == "<redacted>, <redacted>, short, false and long enough"


def test_a_record_keeps_the_fields_that_programs_act_on(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "exception")
    at = Location("a.py", 1, "f", f"login(token='{SECRET}')")
    failure = Failure("exception", "exception", locations=(at,), context={"api_key": SECRET})
    assert redacted(failure) == Failure(
        "exception",
        "<redacted>",
        locations=(Location("a.py", 1, "f", "login(token='<redacted>')"),),
        context={"api_key": "<redacted>"},
    )


def test_no_part_of_a_secret_survives_a_cut():
    text = f"{'x ' * 50}https://h.invalid/a?first={'A' * 3000}&last={'A' * 40} end"
    for limit in (60, 130, 500, 3000):
        assert "A" not in clip(text, limit)
