"""What an archive holds of a policy beyond SB3's own members: its other data, and a probe to check it by."""

import contextlib
import json
import zipfile

from stable_baselines3.common.base_class import BaseAlgorithm

from ....envs.scrubbing import is_secret
from ....workers.acting.actor import Noise, Probe
from ....workers.batches import Batch, by_key
from ....workers.policies.network_state import restore_state, state_of
from ....workers.policies.steps import noise_for
from ....workers.policies.weight_source import probe_of
from ...learners.build import is_built_in
from .members import read_arrays, read_state, write_arrays, write_state

NETWORK, PROBE = "gymwire/network", "gymwire/probe"


def write_network(archive: zipfile.ZipFile, model: BaseAlgorithm, observations: Batch) -> None:
    in_sb3s_members = set(map(id, model.policy.state_dict(keep_vars=True).values()))
    write_state(archive, NETWORK, state_of(model.policy, in_sb3s_members, is_secret))
    about, arrays = None, []
    # A network that fails may be why the run is ending, and its weights are still worth saving.
    with contextlib.suppress(Exception):
        probe = _probe(model, observations)
        parts = by_key(probe.observations)
        about = {"keys": list(parts), "tolerance": probe.tolerance}
        arrays = [probe.noise, probe.readings, *parts.values()]
    archive.writestr(f"{PROBE}.json", json.dumps(about))
    write_arrays(archive, f"{PROBE}.npy", arrays)


def restore_network(archive: zipfile.ZipFile, model: BaseAlgorithm) -> None:
    if state := read_state(archive, NETWORK):
        restore_state(model.policy, state)


def read_probe(archive: zipfile.ZipFile) -> Probe | None:
    about = f"{PROBE}.json" in archive.namelist() and json.loads(archive.read(f"{PROBE}.json"))
    if not about:
        return None
    noise, readings, *parts = read_arrays(archive, f"{PROBE}.npy", 2 + len(about["keys"]))
    observations = dict(zip(about["keys"], parts, strict=True))
    return Probe(observations.get("", observations), noise, readings, about["tolerance"])


def computes_as_saved(model: BaseAlgorithm, saved: Probe) -> bool:
    now = _probe(model, saved.observations, saved.noise)
    return saved._replace(tolerance=max(saved.tolerance, now.tolerance)).admits(now.readings)


def _probe(model: BaseAlgorithm, observations: Batch, drawn: Batch = None) -> Probe:
    built_in = is_built_in(model)
    return probe_of(model, built_in, observations, 1, noise_for(model, observations) if built_in else Noise(), drawn)
