"""What an archive holds of a policy beyond SB3's own members: its other data, and a probe to check it by."""

import contextlib
import json
import zipfile

from stable_baselines3.common.base_class import BaseAlgorithm

from ....envs.scrubbing import is_secret
from ....workers.acting.probe import Probe
from ....workers.batches import Batch, by_key
from ....workers.policies.network_state import restore_state, state_of
from ....workers.policies.probing import ActingStyle, is_scored_by_predict, plan_for, probe_of
from .members import read_arrays, read_state, write_arrays, write_state

NETWORK, PROBE = "gymwire/network", "gymwire/probe"


def write_network(archive: zipfile.ZipFile, model: BaseAlgorithm, observations: Batch) -> None:
    in_sb3s_members = set(map(id, model.policy.state_dict(keep_vars=True).values()))
    write_state(archive, NETWORK, state_of(model.policy, in_sb3s_members, is_secret))
    about, arrays = None, []
    # A network that fails may be why the run is ending, and its weights are still worth saving.
    with contextlib.suppress(Exception):
        predicts = is_scored_by_predict(model, observations)
        probe = probe_of(model, plan_for(model, observations, ActingStyle(), predicts), observations)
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
    """Through the policy step or through `predict`, either of which may have made the probe."""
    for predicts in (True,) if is_scored_by_predict(model, saved.observations) else (False, True):
        plan = plan_for(model, saved.observations, ActingStyle(), predicts)
        if plan.noise.shape == saved.noise.shape[1:]:
            now = probe_of(model, plan, saved.observations, saved.noise)
            if saved._replace(tolerance=max(saved.tolerance, now.tolerance)).admits(now.readings):
                return True
    return False
