"""Tests that the schemas of saved records cover every field, in constructor order."""

from dataclasses import fields

import pytest

from calibrant.frames.summary import cell_sums
from calibrant.frames.summary import result as summary_result
from calibrant.maps import CalibrationMap
from calibrant.methods.online import state
from calibrant.runtime import model, schema

UNSAVED_FIELDS = {"cached_forecasters", "late_offset"}
SCHEMAS = {
    value.record_type: value
    for module in (schema, model, state, summary_result, cell_sums)
    for value in [*vars(module).values(), *schema.MAP_SCHEMAS.values()]
    if isinstance(value, schema.RecordSchema)
}


def iter_subclasses(base_type):
    for subclass in base_type.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def test_every_map_kind_has_a_schema():
    actual = {kind: map_schema.record_type for kind, map_schema in schema.MAP_SCHEMAS.items()}
    assert actual == {
        cls.kind: cls for cls in iter_subclasses(CalibrationMap) if "kind" in vars(cls)
    }


@pytest.mark.parametrize("record_type", SCHEMAS, ids=lambda cls: cls.__name__)
def test_schema_covers_every_field_in_constructor_order(record_type):
    record_schema = SCHEMAS[record_type]
    expected = [object() for field in fields(record_type) if field.name not in UNSAVED_FIELDS]
    record = record_type(*expected)
    assert [getter(record) for _, getter, _ in record_schema.fields] == expected
    assert len(set(record_schema.keys)) == len(expected)
