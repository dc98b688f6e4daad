import functools
import json

from support import ROOT


@functools.cache
def _validator():
    import jsonschema

    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    return kind(schema)


def validate(report):
    """Against the published schema, which may also not lack any field that reports have."""
    _validator().validate(report)
    schema = _validator().schema
    assert set(report) <= set(schema["properties"])
    assert set(report["cleanup"]) <= set(schema["$defs"]["cleanup"]["properties"])
    for entry in report["cleanup"]["ended"] + report["cleanup"]["survivors"]:
        assert set(entry) <= set(schema["$defs"]["process"]["properties"])
