import pytest


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """A page runs in a folder of its own, where files stand in for what it names on Hugging Face."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("wmrt.tasks.tworoom.TwoRoom.small_episodes", 20)
    monkeypatch.setattr("wmrt.evaluate.offline.decoder.STEPS", 20)
