import json

import numpy as np
import pytest

from copt import redaction
from copt.redaction import masked, masked_paths, redact, remember, secrets_in, unmasked

SETTINGS = {
    "env": [
        {
            "id": "arm:make",
            "kwargs": {
                "api_key": "key-0123456789",
                "robot": {"password": 123456, "speed": 0.5, "use_token": True},
                "url": "https://ann:hunter2hunter2@arm.example/v1?access_token=abcdefghij&mode=fast",
                "credentials": {"user": "ann", "keys": ["first", "second"]},
            },
        }
    ],
    "tasks": {"PickToken": {"steps": 5}},
}


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


def test_masking_hides_secrets_at_any_depth_and_nothing_else():
    assert masked(SETTINGS) == {
        "env": [
            {
                "id": "arm:make",
                "kwargs": {
                    "api_key": "***",
                    "robot": {"password": "***", "speed": 0.5, "use_token": True},
                    "url": "https://***@arm.example/v1?access_token=***&mode=fast",
                    "credentials": {"user": "***", "keys": ["***", "***"]},
                },
            }
        ],
        "tasks": {"PickToken": {"steps": 5}},
    }


def test_secrets_kept_apart_restore_the_settings():
    public, secrets = json.loads(json.dumps([masked(SETTINGS), secrets_in(SETTINGS)]))
    assert secrets["env.0.kwargs.api_key"] == "key-0123456789"
    assert masked_paths(public) == list(secrets)
    assert unmasked(public, secrets) == SETTINGS
    assert (masked(public), secrets_in(public), masked_paths(SETTINGS)) == (public, {}, [])


def test_a_secret_given_again_wins_over_the_stored_one():
    assert unmasked({"token": "new"}, {"token": "old"}) == {"token": "new"}


def test_values_that_json_cannot_hold_pass_through():
    goal = np.zeros(3)
    assert masked({"goal": goal})["goal"] is goal
    assert secrets_in({"goal": goal, "noise": float("nan")}) == {}


def test_remembered_secrets_leave_any_text():
    text = "KeyError: key-0123456789, hunter2hunter2 and abcdefghij at 0.5"
    assert redact(text) == text
    remember(SETTINGS)
    assert redact(text) == "KeyError: ***, *** and *** at 0.5"
