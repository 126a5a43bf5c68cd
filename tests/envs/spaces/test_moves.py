"""`legal_actions` becomes a mask that allows those actions and no other."""

import enum
import itertools
import uuid
from typing import Annotated, ClassVar, Literal

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from peers import InProcess, count
from pydantic import BaseModel, Field, model_validator

from gymwire.envs import Action, GymwireError, Ignore, IllegalAction, ProtocolError, make


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Square(BaseModel):
    x: int = Field(ge=1, le=3)
    y: Literal["a", "b"]


class Slide(Action):
    action_type: ClassVar[str] = "slide"
    start: Square
    end: Square | None
    ticket: Annotated[str, Ignore()] = Field(default_factory=lambda: uuid.uuid4().hex)

    @model_validator(mode="after")
    def _moves(self):
        assert self.start != self.end
        return self


class Paint(Action):
    action_type: ClassVar[str] = "paint"
    colour: Colour
    share: float = Field(ge=0, le=0.3, multiple_of=0.1)
    twice: bool


class Pass(Action):
    action_type: ClassVar[str] = "pass"


class Order(Action):
    action_type: ClassVar[str] = "order"
    unit: int = Field(ge=0, lt=300)
    target: int = Field(ge=-50, lt=50)


class Steer(Action):
    action_type: ClassVar[str] = "steer"
    angle: float = Field(ge=0, le=1)


def game(actions, legal):
    cls = type("Game", (InProcess,), {"REGISTER_ACTIONS": actions, "legal_actions": lambda self, observe: legal})
    env = make(cls, {"frames": [count(7)]})
    env.reset()
    return env


def without_tickets(actions):
    return {action.model_dump_json(exclude={"ticket"}) for action in actions}


SQUARES = [Square(x=x, y=y) for x in (1, 2, 3) for y in "ab"]
ALL = [
    *(Slide(start=start, end=end) for start in SQUARES for end in [*SQUARES, None] if start != end),
    *(Paint(colour=c, share=s, twice=t) for c, s, t in itertools.product(Colour, (0, 0.1, 0.2, 0.3), (False, True))),
    Pass(),
]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(ALL), min_size=1, max_size=8))
def test_any_list_of_actions_is_exactly_what_can_be_sent(legal):
    env = game([Slide, Paint, Pass], legal)
    assert env.action_space == spaces.Discrete(len(ALL))
    for index, is_legal in enumerate(env.action_masks()):
        if is_legal:
            env.step(index)
        else:
            with pytest.raises(IllegalAction):
                env.step(index)
    classes = env.env.actions()
    sent = [classes[frame["action_type"]].model_validate(frame) for frame in env.env.connection.sent[1:]]
    assert without_tickets(sent) == without_tickets(legal) and len(sent) == len(without_tickets(legal))


def test_values_by_field_allow_their_combinations_and_leave_other_fields_and_actions_free():
    env = game([Paint, Pass], {"colour": ["red"], "share": np.array([0.1, 0.1 * 3])})
    legal = [env.schema.decode(index) for index in np.flatnonzero(env.action_masks()).tolist()]
    expected = [Paint(colour=Colour.RED, share=share, twice=twice) for share in (0.1, 0.3) for twice in (False, True)]
    assert legal == [*expected, Pass()]


@pytest.mark.parametrize(
    "legal",
    [{"unit": [4, 299], "target": range(-50, -48)}, [Order(unit=u, target=t) for u in (4, 299) for t in (-50, -49)]],
)
def test_many_combinations_are_masked_field_by_field(legal):
    env = game([Order], legal)
    assert env.action_space == spaces.MultiDiscrete([300, 100])
    assert np.flatnonzero(env.action_masks()).tolist() == [4, 299, 300, 301]
    assert env.schema.moves.describe(env.action_masks()) == "unit: 4, 299; target: -50, -49"
    env.step(np.array([299, 1]))
    with pytest.raises(IllegalAction, match=r"Order\(unit=5, target=-50\)"):
        env.step(np.array([5, 0]))
    assert env.env.connection.sent[1:] == [{"action_type": "order", "unit": 299, "target": -49}]


@pytest.mark.parametrize(
    ("actions", "legal", "complaint"),
    [
        ([Paint], None, "must return a list of Actions, or"),
        ([Paint], [0, 1], "0 is none of REGISTER_ACTIONS"),
        ([Paint], [Pass()], "is none of REGISTER_ACTIONS"),
        ([Paint], {"color": ["red"]}, "Did you mean colour?"),
        ([Paint], {"colour": "red"}, "with a list of values"),
        ([Paint], {"colour": ["green"]}, "'green', which Paint.colour cannot be"),
        ([Order], {"unit": np.array([True, False])}, "True, which Order.unit cannot be"),
        ([Order], {"unit": [300]}, "300, which Order.unit cannot be"),
        ([Order], [Order(unit=0, target=0), Order(unit=1, target=1)], "a mix of two"),
        ([Order, Pass], [Pass()], "30,001 combinations"),
        ([Steer], [], "Steer.angle is not one"),
    ],
)
def test_what_cannot_be_masked_is_named(actions, legal, complaint):
    with pytest.raises(GymwireError, match=complaint):
        game(actions, legal).action_masks()


@pytest.mark.parametrize(
    ("action", "legal"), [(Paint, []), (Paint, {}), (Paint, {"twice": []}), (Order, {"target": []}), (Order, [])]
)
def test_a_state_without_a_legal_action_is_named(action, legal):
    with pytest.raises(ProtocolError, match=r"Game.legal_actions leaves no action for Count\(n=7.0\)"):
        game([action], legal).action_masks()
