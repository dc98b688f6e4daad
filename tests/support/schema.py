import json

from support import ROOT


def validate(report):
    """Against the published schema, which may also not lack any field that reports have."""
    import jsonschema

    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    jsonschema.validate(report, schema)
    assert set(report) <= set(schema["properties"])
    assert set(report["cleanup"]) <= set(schema["$defs"]["cleanup"]["properties"])
    for entry in report["cleanup"]["ended"] + report["cleanup"]["survivors"]:
        assert set(entry) <= set(schema["$defs"]["process"]["properties"])
