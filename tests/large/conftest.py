import pytest

from tests.cases.large import treat_all_as_large


@pytest.fixture
def large(monkeypatch):
    treat_all_as_large(monkeypatch)
