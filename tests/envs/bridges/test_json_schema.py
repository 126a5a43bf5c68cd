"""A model that is made from a published schema has the spaces of the model that the schema was made from."""

import enum
from typing import Annotated, Any, Literal

import pytest
from peers import Count
from pydantic import BaseModel, Field

from gymwire.envs import GymwireError
from gymwire.envs.bridges.json_schema import SchemaReader
from gymwire.envs.bridges.models import action_class, observe_class
from gymwire.envs.spaces.schema import Schema


class Gear(enum.Enum):
    LOW, HIGH = "low", "high"


class Point(BaseModel):
    x: float = Field(gt=-1, le=1)
    y: int = Field(ge=0, le=10, multiple_of=5)


class Rich(BaseModel):
    flag: bool
    gear: Gear
    only: Literal["one"]
    target: Point | None = None
    path: list[Point] = Field(min_length=1, max_length=2)
    pair: tuple[bool, Annotated[int, Field(ge=0, le=3)]]
    awkward: bool = Field(alias="2 be or-not")
    reserved: bool = Field(alias="copy")


class Tree(BaseModel):
    size: int | None
    child: Tree | None
    rows: list[list[float]]


def read(model, amendments, is_played=True):
    problems = []
    fields = SchemaReader(model.model_json_schema(), "env.kwargs.action", is_played, problems).fields(amendments)
    if problems:
        raise GymwireError(problems)
    return fields


def test_every_action_of_the_copy_is_valid_for_the_original():
    schema = Schema({"count": Count}, {"a": action_class("Copy", "a", read(Rich, {}))})
    space = schema.spaces()[1]
    space.seed(0)
    actions = [
        Rich.model_validate(schema.decode(space.sample()).model_dump(mode="json", by_alias=True)) for _ in range(99)
    ]
    assert not schema.problems
    assert {(action.gear, action.target is None, len(action.path)) for action in actions} == {
        (gear, is_none, length) for gear in Gear for is_none in (True, False) for length in (1, 2)
    }


def test_all_that_is_lacking_is_listed_and_the_overrides_supply_it():
    with pytest.raises(GymwireError) as caught:
        read(Tree, {})
    for override in ("size.minimum=", "child=ignore", "rows.maxItems=", "rows.items.maxItems=", "items.items.maximum="):
        assert override in str(caught.value)
    rows = {"maxItems": 2, "items": {"maxItems": 2}}
    assert list(read(Tree, {"child": "ignore", "rows": rows}, is_played=False)) == ["size", "rows"]


def test_a_dict_and_a_field_without_a_type_can_be_given_a_layout():
    class Loose(BaseModel):
        stats: dict[str, float]
        extra: Any

    with pytest.raises(GymwireError, match=r"stats\.properties\.KEY\.type=number.*extra\.type=number"):
        read(Loose, {}, is_played=False)
    amendments = {"stats": {"properties": {"speed": {"type": "number"}}}, "extra": {"type": "boolean"}}
    made = observe_class("Copy", "a", read(Loose, amendments, is_played=False))
    assert made(stats={"speed": 2, "other": 3}, extra=True).model_dump() == {"stats": {"speed": 2}, "extra": True}


@pytest.mark.parametrize(
    ("amendments", "message"),
    [
        ({"flog": "ignore"}, "action.flog names no field"),
        ({"flag": 3}, "must be ignore, or hold keywords"),
        ({"flag": "ignore"}, "is required"),
        ({"pair": {"items": {"maximun": 2}}}, "maximun is no keyword"),
        ({"path": {"maxItems": "many"}}, "maxItems must be a number"),
    ],
)
def test_a_wrong_override_is_named(amendments, message):
    with pytest.raises(GymwireError, match=message):
        read(Rich, amendments)
