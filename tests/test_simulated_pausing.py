"""Chunks that are paused between layers, on the simulator. A development build pauses every one when told to."""

from test_accuracy import drafts
from test_simulated_gpu import MODELS, simulator
from test_simulated_ranks import TWO_CARDS, sharing_above_32_tokens

__all__ = ["simulator"]

MODEL = MODELS / "deepseek-v3-mini"
FLAGS = ("--device", "cuda", "--max-num-seqs", 2, "--kv-cache-memory-bytes", "8M", "--strict-kernels", *drafts(1))
PROMPT = [20 + index * index % 200 for index in range(50)]


def assert_pauses_change_no_bit(launch, flags, env, prompts):
    """A paused chunk fills half of a step, so both servers cut the prompt after 40 tokens or just before."""
    plain = launch(MODEL, *FLAGS, *flags, "--max-num-batched-tokens", 40, env=env)
    env = env | {"OCTAVO_PAUSE_AFTER_LAYERS": "1"}
    pausing = launch(MODEL, *FLAGS, *flags, "--max-num-batched-tokens", 80, env=env)
    body = {"prompt": prompts, "max_tokens": 5, "temperature": 0, "ignore_eos": True, "echo": True, "logprobs": 0}
    assert pausing.post("/v1/completions", body)["choices"] == plain.post("/v1/completions", body)["choices"]
    assert pausing.metric("octavo_steps_paused_total") > plain.metric("octavo_steps_paused_total") == 0


def test_a_lone_prompt_gets_the_same_bits_from_the_prefill_kernels(launch, simulator):
    assert_pauses_change_no_bit(launch, (), simulator, [PROMPT])


def test_a_prompt_and_a_stream_get_the_same_bits_from_two_batch_invariant_ranks(octavo, launch, simulator, tmp_path):
    env = simulator | TWO_CARDS
    # The passes with the chunk take shares of the tokens, and those without it do not.
    shares = sharing_above_32_tokens(octavo, MODEL, env, tmp_path / "tuned.json")
    assert_pauses_change_no_bit(launch, ("--batch-invariant", "-tp", 2, "-ep", *shares), env, [[5, 6, 7], PROMPT])
