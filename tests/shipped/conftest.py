import pytest

from tests.cases import shipping


@pytest.fixture
def export(tmp_path):
    """Exports to a new ONNX file, by the exporter that starts quickest unless `dynamo` is set."""
    paths = (tmp_path / f"model{number or ''}.onnx" for number in range(1000))
    return lambda model, *args, dynamo=False, **options: shipping.to_onnx(model, args, next(paths), dynamo, **options)
