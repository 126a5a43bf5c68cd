"""Messages to spaces and back."""

import base64
import enum
import json
import random
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import pytest
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, Field, create_model

from gymwire.envs import Action, Array, Audio, Encoder, GymwireError, Ignore, Observe, ProtocolError, Text
from gymwire.envs.spaces.schema import Schema
from gymwire.envs.spaces.text import hash_text

NAMES = ["x", "温度", "type", "values", "training", "forward", "vector", "model_id", "description", "größe"]
UNIT = Annotated[float, Field(ge=0, le=1)]
IMAGE = Annotated[np.ndarray, Array((64, 64, 3), "uint8")]


class Colour(enum.Enum):
    RED = "red"
    GREEN = 2


class Pair(BaseModel):
    on: bool
    level: UNIT


class Named(NamedTuple):
    on: bool
    level: UNIT


class Tree(BaseModel):
    child: Tree | None = None


def message(base, tag="m", /, **fields):
    model = create_model(tag.title(), __base__=base, **fields)
    setattr(model, base.TAG_KEY, tag)
    return model


def schema(observes=(), actions=()):
    observes, actions = observes or [message(Observe)], actions or [message(Action)]
    return Schema({each.observe_type: each for each in observes}, {each.action_type: each for each in actions})


def observed(annotation, value):
    model = message(Observe, x=annotation)
    derived = schema([model])
    observation = derived.episode_encoder()(model(x=value))
    assert observation in derived.spaces()[0]
    return observation


def random_field(rng, playable, depth=0):
    """An annotation, and a function that draws a valid JSON value for it."""
    kinds = ["float", "int", "step", "bool", "literal", "enum", "array"]
    kinds += [] if playable else ["free", "text", "image", "audio"]
    kinds += ["optional", "tuple", "list", "model"] * 2 if depth < 2 else []
    low = rng.choice([0, -1, 0.7, -273.15, 1e-6, 1e9])
    high = low + rng.choice([1e-3, 0.1, 1, 1e6])
    match rng.choice(kinds):
        case "float":
            bounds = {rng.choice(["ge", "gt"]): low, rng.choice(["le", "lt"]): high}
            return Annotated[float, Field(**bounds)], lambda: low + (high - low) * rng.uniform(0.01, 0.99)
        case "int":
            first = rng.randint(-9, 9)
            last = first + rng.choice([0, 1, 5, 255, 256, 10**6, 2**70])
            bounds = rng.choice([{"ge": first, "le": last}, {"gt": first - 1, "lt": last + 1}])
            return Annotated[int, Field(**bounds)], lambda: rng.choice([first, last, rng.randint(first, last)])
        case "step":
            kind, step = rng.choice([(int, 5), (float, 0.1), (float, 0.25)])
            return Annotated[kind, Field(gt=-7, le=12, multiple_of=step)], lambda: rng.choice([-5, 0, 10])
        case "bool":
            return bool, lambda: rng.random() < 0.5
        case "literal":
            options = rng.sample(["a", "左", 3, -1, None], rng.randint(1, 4))
            return Literal[tuple(options)], lambda: rng.choice(options)
        case "enum":
            return Colour, lambda: rng.choice(["red", 2])
        case "array":
            marker = rng.choice(
                [Array((2, 3), "float32", 0.7, 1.1), Array(3, "int32", -2, 7), Array(2, "uint8"), Array(2, "bool")]
            )
            return Annotated[np.ndarray, marker], lambda: np.full(marker.shape, rng.choice(marker.bounds)).tolist()
        case "free":
            return rng.choice([int, float, Annotated[float, Field(ge=0)]]), lambda: rng.choice([0, 7, 10**30])
        case "text":
            return rng.choice([str, Annotated[str, Text(8)]]), lambda: rng.choice(["", "a", "你好，世界", "🙂" * 99])
        case "image":
            pixels = base64.b64encode(rng.randbytes(36 * 40)).decode()
            return Annotated[np.ndarray, Array((36, 40), "uint8")], lambda: pixels
        case "audio":
            return Annotated[np.ndarray, Audio(800, 0.1)], lambda: [rng.uniform(-1, 1)] * rng.randint(0, 80)
        case "optional":
            inner, draw = random_field(rng, playable, depth + 1)
            return inner | None, lambda: rng.choice([None, draw()])
        case "tuple":
            parts = [random_field(rng, playable, depth + 1) for _ in range(2)]
            return tuple[parts[0][0], parts[1][0]], lambda: [draw() for _, draw in parts]
        case "list":
            (inner, draw), least = random_field(rng, playable, depth + 1), rng.randint(0, 3)
            annotation = Annotated[list[inner], Field(min_length=least, max_length=3)]
            return annotation, lambda: [draw() for _ in range(rng.randint(least, 3))]
        case _:
            fields, draw = random_fields(rng, playable, depth + 1)
            return create_model("Nested", __config__=ConfigDict(protected_namespaces=()), **fields), draw


def random_fields(rng, playable, depth=0):
    fields, draws = {}, {}
    for name in rng.sample(NAMES, rng.randint(1, 3)):
        alias = rng.choice([None, f"{name}.wire"])
        annotation, draws[alias or name] = random_field(rng, playable, depth)
        fields[name] = (annotation, Field(alias=alias))
    return fields, lambda: {key: draw() for key, draw in draws.items()}


def corners(space, rng):
    if isinstance(space, spaces.Box):
        mixed = [np.float32(rng.choices([-1, 0, 1], k=space.shape[0])) for _ in range(4)]
        return [space.low, space.high, *mixed]
    return [0, space.n - 1] if isinstance(space, spaces.Discrete) else [space.nvec * 0, space.nvec - 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_every_valid_message_is_encoded_inside_the_space(seed):
    rng = random.Random(seed)
    drawn = [random_fields(rng, playable=False) for _ in range(rng.randint(1, 3))]
    models = {message(Observe, f"o{at}", **fields): draw for at, (fields, draw) in enumerate(drawn)}
    derived = schema(list(models))
    assert not derived.unobservable
    space, encode = derived.spaces()[0], derived.episode_encoder()
    for model in rng.choices(list(models), k=12):
        assert encode(model.model_validate(models[model]())) in space
    assert all(f"observe {model.observe_type}" in derived.describe() for model in models)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_every_action_of_the_space_is_a_valid_message_on_the_wire(seed):
    rng = random.Random(seed)
    models = [message(Action, f"a{at}", **random_fields(rng, playable=True)[0]) for at in range(rng.randint(1, 3))]
    derived = schema(actions=models)
    assert not derived.unplayable
    space = derived.spaces()[1]
    space.seed(seed)
    for action in [*corners(space, rng), *(space.sample() for _ in range(8))]:
        decoded = derived.decode(action)
        frame = json.loads(json.dumps(decoded.to_frame(), allow_nan=False))
        assert type(decoded).model_validate(frame).to_frame() == frame


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Annotated[float, Field(ge=-20, le=60)], 0, [-0.5]),
        (Annotated[int, Field(ge=3, le=7)], 7, [1]),
        (Annotated[float, Field(ge=0)], 1234.5, [1234.5]),
        (bool, True, [1]),
        (Literal["a", "b", "c"], "b", [0, 1, 0]),
        (Colour, 2, [0, 1]),
        (float | None, None, [0, 0]),
        (float | None, 0, [1, 0]),
        (tuple[float, bool], [4, False], [4, 0]),
        (Annotated[list[float], Field(min_length=2, max_length=2)], [5, 6], [5, 6]),
        (Annotated[list[float], Field(max_length=3)], [5, 6], [1, 1, 0, 5, 6, 0]),
        (Named, [True, 0], [1, -1]),
        (Annotated[np.ndarray | None, Array(2)], None, [0, 0, 0]),
        (Pair, {"level": 0, "on": True}, [1, -1]),
        (Annotated[np.ndarray, Array((2, 2))], [[1, 2], [3, 4]], [1, 2, 3, 4]),
        (Annotated[np.ndarray, Array(2, "int16")], base64.b64encode(b"\x01\x00\x00\x01").decode(), [1, 256]),
        (Annotated[np.ndarray, Array(2, "uint8")], [0, 255], [-1, 1]),
        (Annotated[dict, Encoder(lambda value: [len(value), 7], 2)], {"a": 1}, [1, 7]),
        (tuple[Annotated[dict, Ignore()], float], [{}, 3], [3]),
    ],
)
def test_an_observed_field_has_its_documented_encoding(annotation, value, expected):
    assert observed(annotation, value).tolist() == expected


def test_outcome_keys_are_never_observed_under_any_field_name():
    model = message(Observe, x=float, reward=float, over=(bool, Field(alias="terminated")))
    assert schema([model]).episode_encoder()(model(x=1, reward=2, terminated=True)).tolist() == [1]


def test_several_observe_types_show_the_latest_of_each_and_which_is_newest():
    left, right = message(Observe, "left", x=float), message(Observe, "right", y=float)
    derived = schema([left, right])
    encode = derived.episode_encoder()
    seen = [encode(each) for each in (left(x=5), right(y=6), left(x=7))]
    assert np.array(seen).tolist() == [[1, 0, 5, 0], [0, 1, 5, 6], [1, 0, 7, 6]]
    assert derived.episode_encoder()(right(y=8)).tolist() == [0, 1, 0, 8]


def test_an_array_that_is_left_out_is_observed_as_its_default():
    model = message(Observe, x=(Annotated[np.ndarray, Array(2)], [3, 4]))
    assert schema([model]).episode_encoder()(model()).tolist() == [3, 4]


def test_an_image_is_the_same_as_a_list_and_as_base64():
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    for value in (pixels.tolist(), base64.b64encode(pixels.tobytes()).decode()):
        assert np.array_equal(observed(IMAGE, value)["M/x"], pixels)


@pytest.mark.parametrize(
    ("marker", "value", "complaint"),
    [
        (Array((2, 2)), [1, 2, 3], "expected the shape"),
        (Array((40, 40), "uint8"), "iVBORw0KGgo=", "a PNG or JPEG file; send the raw pixels"),
        (Array(1), [float("nan")], "finite"),
        (Array(1, "float16"), [10**6], "finite"),
        (Array(1, "float16"), base64.b64encode(np.float16("inf").tobytes()).decode(), "finite"),
        (Array(1), ["a"], "expected numbers"),
        (Array(1), "not base64!", "base64"),
        (Array(1, "uint8"), [256], "from 0 to 255"),
        (Array(1, "int32"), [1.5], "whole numbers"),
        (Array(1, low=0, high=1), [1.01], "from 0 to 1"),
        (Audio(100, 0.1), [0.0] * 11, "at most 0.1 s"),
        (Audio(100), [[0.0, 0.0]], "one channel"),
        (Audio(100), [3000], "PCM as base64"),
    ],
)
def test_a_bad_array_is_refused_and_never_cast_into_shape(marker, value, complaint):
    with pytest.raises(ValueError, match=complaint):
        observed(Annotated[np.ndarray, marker], value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (float, float("nan")),
        (float, 1e39),
        (Annotated[str, Encoder(lambda _: [1, 2], 3)], ""),
        (Annotated[str, Encoder(lambda _: [np.inf], 1)], ""),
    ],
)
def test_what_a_policy_cannot_take_is_an_error_that_names_the_field(annotation, value):
    with pytest.raises(ProtocolError, match=r"M\.x"):
        observed(annotation, value)


def test_a_higher_tone_peaks_in_a_higher_band_as_floats_and_as_pcm():
    annotation, peaks = Annotated[np.ndarray, Audio(16_000, 0.5)], []
    for hertz in (200, 1000, 5000):
        wave = 0.5 * np.sin(2 * np.pi * hertz * np.arange(8000) / 16_000)
        picture = observed(annotation, wave.tolist())["M/x"]
        pcm = base64.b64encode((wave * 32768).astype("<i2").tobytes()).decode()
        assert picture.shape == (32, 25)
        assert np.allclose(observed(annotation, pcm)["M/x"], picture, atol=0.01)
        peaks.append(picture.mean(1).argmax())
    assert peaks[0] < peaks[1] < peaks[2]


@pytest.mark.parametrize(
    ("text", "near", "far"),
    [("open the door", "open that door", "pick up a key"), ("请把门打开", "把门打开吧", "今天天气很好")],
)
def test_texts_that_share_words_are_encoded_near_each_other(text, near, far):
    text, near, far = (observed(str, each) for each in (text, near, far))
    assert text @ near > text @ far + 0.25


def test_the_text_encoding_never_changes_under_saved_policies():
    counts = hash_text("Hi 你好", 4)
    assert np.round(counts, 3).tolist() == [0.408, 0.0, 0.816, 0.408]


@pytest.mark.parametrize(
    ("fields", "space", "action", "expected"),
    [
        ({"n": Annotated[int, Field(ge=3, le=7)]}, spaces.Discrete(5), 0, {"n": 3}),
        ({"n": Literal["a", "b"] | None}, spaces.Discrete(3), 2, {"n": None}),
        ({"c": Colour, "b": bool}, spaces.MultiDiscrete([2, 2]), [1, 0], {"c": 2, "b": False}),
        ({"p": (UNIT, Field(alias="P"))}, spaces.Box(-1, 1, (1,)), [0.5], {"P": 0.75}),
        ({"p": UNIT}, spaces.Box(-1, 1, (1,)), [9], {"p": 1}),
        ({"p": Annotated[float, Field(gt=0, lt=1)]}, spaces.Box(-1, 1, (1,)), [1], {"p": 1 - 2**-53}),
        ({"p": Pair}, spaces.Box(-1, 1, (3,)), [0.1, 0.2, -1], {"p": {"on": True, "level": 0}}),
        ({"p": Named}, spaces.Box(-1, 1, (3,)), [0.1, 0.2, -1], {"p": [True, 0]}),
        ({"b": bool, "note": (Annotated[str, Ignore()], "hi")}, spaces.Discrete(2), 1, {"b": True, "note": "hi"}),
    ],
)
def test_an_action_has_its_documented_space_and_decoding(fields, space, action, expected):
    derived = schema(actions=[message(Action, **fields)])
    assert derived.spaces()[1] == space
    assert derived.decode(action).to_frame() == {"action_type": "m", **expected}


def test_several_action_types_of_one_choice_each_share_a_discrete_space():
    derived = schema(actions=[message(Action, "wait"), message(Action, "go", way=Literal["l", "r"])])
    assert derived.spaces()[1] == spaces.Discrete(3)
    assert [list(derived.decode(at).to_frame().values()) for at in range(3)] == [["wait"], ["go", "l"], ["go", "r"]]


@pytest.mark.parametrize(("annotation", "action"), [(bool, 2), (bool, -1), (bool, 0.5), (UNIT, [np.nan]), (UNIT, [])])
def test_an_action_outside_the_space_is_refused(annotation, action):
    with pytest.raises(ValueError, match="not in the action space"):
        schema(actions=[message(Action, x=annotation)]).decode(action)


@pytest.mark.parametrize(
    ("annotation", "fix", "observable"),
    [
        (float, "Field(ge=0, le=1)", True),
        (Annotated[int, Field(ge=0)], "Field(ge=0, le=1)", True),
        (str, "Literal[", True),
        (Annotated[np.ndarray, Array(2)], "low=-1, high=1", True),
        (Annotated[np.ndarray, Audio(8000)], "Literal", True),
        (Annotated[int, Ignore()], "no default", True),
        (list[bool], "max_length", False),
        (dict[str, int], "Encoder(", False),
        (Any, "Ignore()", False),
        (int | str, "nested model", False),
        (Tree, "fixed depth", False),
    ],
)
def test_a_field_that_no_policy_can_use_is_named_with_its_fix(annotation, fix, observable):
    derived = schema([message(Observe, x=annotation)], [message(Action, x=annotation)])
    assert bool(derived.unobservable) != observable
    for problem in [derived.unplayable[0], *derived.unobservable]:
        assert problem.startswith("M.x") and fix in problem


def test_bounds_that_leave_no_value_are_refused():
    with pytest.raises(GymwireError, match=r"M\.x has no valid value"):
        schema(actions=[message(Action, x=Annotated[int, Field(gt=0, lt=1)])])


def test_a_field_may_be_called_description():
    class Room(Observe):
        """Where the player is."""

        observe_type: ClassVar[str] = "room"
        description: str

    assert Room.model_fields["description"].is_required()
    assert "observe room (Room): Where the player is.\n  description: text" in schema([Room]).describe()
