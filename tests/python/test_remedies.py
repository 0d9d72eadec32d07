"""Advice travels as data, and each entry point words it with its own keywords."""

import logging
import pickle

import numpy as np
import pytest

import shardkeep
from jobs import on_ranks
from shardkeep import OptionChange, Remedy
from shardkeep._base import _notes, _remedies
from shardkeep._base._remedies import NO_KEYWORDS, Wording, setting, worded_by

KEYWORDS = ["overwrite", "strict", "exclude", "rename", "to", "config", "dtype"]
CONVERSION = Remedy("So", (OptionChange("to", True, ("hf",)), OptionChange("dtype", False)), True)
REMEDIES = (setting("To skip it", "exclude", "a.*", "é"), setting("To fit", "config"), CONVERSION)


def text_of(remedy, wording):
    with worded_by(wording):
        return str(shardkeep.Error("It failed.", remedies=[remedy]))


@pytest.mark.parametrize(
    ("changes", "action"),
    [
        ([("overwrite",)], "give overwrite=True"),
        ([("strict", False)], "give strict=False"),
        ([("dtype", False)], "leave out dtype="),
        ([("exclude",)], "use exclude=[...]"),
        ([("exclude", True, ("a.*", r"b\["))], r'add ["a.*", "b\\["] to exclude='),
        ([("rename", True, ("old.=",))], 'add {"old.": ""} to rename='),
        ([("to", True, ("hf",)), ("config",)], 'give to="hf" and use config='),
        ([("step", True, ("4",))], "give Run.resume() step=4"),
    ],
)
def test_remedy_is_worded_with_keywords_or_left_out(changes, action):
    remedy = Remedy("So", tuple(OptionChange(*each) for each in changes))
    assert (
        text_of(remedy, Wording(KEYWORDS, {"step": "Run.resume()"})) == f"It failed. So, {action}."
    )
    assert text_of(remedy, NO_KEYWORDS) == "It failed."


def test_conversion_needs_no_keyword_of_the_failed_call():
    advice = 'So, first call shardkeep.convert(...) with to="hf" and without dtype=.'
    assert text_of(CONVERSION, NO_KEYWORDS) == f"It failed. {advice}"


@pytest.mark.parametrize("kind", [shardkeep.Error, *shardkeep.Error.__subclasses__()])
def test_error_survives_pickling(kind):
    with worded_by(Wording(KEYWORDS)):
        error = kind("It failed.", remedies=REMEDIES)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.message, copy.remedies) == (kind, "It failed.", REMEDIES)
    assert str(copy) == str(error)
    assert '["a.*", "é"] to exclude=' in str(copy)


class Refusing:
    def __init__(self, refuses=True):
        self.refuses = refuses

    def state_dict(self):
        if self.refuses:
            raise shardkeep.UnsupportedError("It failed.", remedies=REMEDIES)
        return {"n": 1}

    def load_state_dict(self, state):
        pass


def test_error_that_python_raises_inside_the_engine_keeps_its_remedies():
    run = shardkeep.Run("run")
    run.save(1, {"a": Refusing(False)})
    with pytest.raises(shardkeep.UnsupportedError) as raised:
        run.resume({"a": Refusing()})
    assert (raised.value.message, raised.value.remedies) == ("It failed.", REMEDIES)
    assert str(raised.value).count("exclude=") == 1
    assert "config=" not in str(raised.value)


def refuse_on_rank_1(rank):
    with pytest.raises(shardkeep.UnsupportedError, match="exclude=") as raised:
        shardkeep.save({"a": Refusing(rank == 1)}, "saved")
    return raised.value.message, raised.value.remedies


def test_other_ranks_get_the_remedies():
    expected = [("rank 1: It failed.", REMEDIES), ("It failed.", REMEDIES)]
    assert on_ranks(2, refuse_on_rank_1) == expected


def test_adapters_wording_replaces_that_of_the_function_that_it_calls():
    with worded_by(NO_KEYWORDS), pytest.raises(shardkeep.UnsupportedError) as raised:
        shardkeep.save({"a": Refusing()}, "saved")
    assert "exclude=" not in str(raised.value)
    assert raised.value.remedies == REMEDIES


def test_engines_remedy_arrives_from_a_blocking_save_and_from_a_handle():
    state = {"w": np.zeros(1)}
    shardkeep.save(state, "saved")
    for save in shardkeep.save, lambda *given: shardkeep.async_save(*given).wait():
        with pytest.raises(shardkeep.AlreadyExistsError, match="overwrite=True") as raised:
            save(state, "saved")
        assert [each.changes for each in raised.value.remedies] == [(OptionChange("overwrite"),)]


def test_notes_of_both_levels_are_shown_by_default_and_carry_their_data(caplog):
    assert shardkeep.Run("run").resume({}) is None
    with worded_by(Wording(KEYWORDS)):
        _notes.from_engine(True, "Beware.", _remedies.to_plain(REMEDIES[:1]))
    fresh_start, warning = caplog.records
    assert (fresh_start.levelno, fresh_start.note_level) == (logging.WARNING, "info")
    assert (warning.levelno, warning.note_level) == (logging.WARNING, "warning")
    assert warning.remedies == REMEDIES[:1]
    assert warning.getMessage() == 'shardkeep: Beware. To skip it, add ["a.*", "é"] to exclude=.'
