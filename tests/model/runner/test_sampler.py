"""A request's random numbers."""

import numpy as np

from clearhead_model.params import SamplingParams
from clearhead_model.runner.sampler import Sampler


def list_uniforms(seed, positions):
    sampler = Sampler(SamplingParams(1.0, seed=seed), [], 10, None)
    return [sampler.get_metadata(position).uniform for position in positions]


def test_random_number_depends_only_on_seed_and_position():
    assert list_uniforms(7, reversed(range(200))) == list_uniforms(7, range(200))[::-1]


def test_neighbouring_seeds_and_blocks_share_no_random_number():
    uniforms = np.array([list_uniforms(seed, range(640)) for seed in (-1, 0, 1, 2, None, None)])
    assert len(np.unique(uniforms)) == uniforms.size
