"""What scripts that were written for vLLM do."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from tqdm import tqdm

from corelm import LLM, EngineArgs, FlexibleArgumentParser, RequestError, SamplingParams, StartError
from tests.checkpoints import eager, random_tokens
from tests.servers import user

GREEDY = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    return eager(tiny, tensor_parallel_size=1, trust_remote_code=True, enable_lora=False)


def test_flags_become_keywords_and_params_can_be_set_afterwards(tiny):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    llm = LLM(**vars(parser.parse_args(["--model", str(tiny), "--enforce-eager"])))
    params = llm.get_default_sampling_params()
    params.max_tokens, params.logprobs, params.ignore_eos = 3, 0, True
    first, second = llm.generate(["a", "b"], params, use_tqdm=False)
    [output] = second.outputs
    chosen = [
        each[token].logprob for each, token in zip(output.logprobs, output.token_ids, strict=True)
    ]
    assert (first.request_id, second.request_id, second.finished) == ("0", "1", True)
    assert len(chosen) == 3 and output.cumulative_logprob == sum(chosen)
    params.top_p = 7
    with pytest.raises(RequestError, match="top_p must be"):
        llm.generate("a", params)


def test_chat_uses_the_template(llm):
    expected = llm.get_tokenizer().apply_chat_template(user("Hi"), add_generation_prompt=True)
    [alone] = llm.chat(user("Hi"), GREEDY)
    assert alone.prompt_token_ids == expected["input_ids"]
    assert llm.chat([user("Ho"), user("Hi")], GREEDY)[1].outputs == alone.outputs
    assert (
        llm.chat(user("Hi"), GREEDY, chat_template="{{ messages[0].content }}!")[0].prompt == "Hi!"
    )


def test_a_structure_as_a_dict_and_a_bar_of_ones_own(llm, capsys):
    params = SamplingParams(structured_outputs={"choice": ["yes"]}, detokenize=True, n=2)
    [result] = llm.generate("a", params, use_tqdm=tqdm)
    assert result.outputs[1].text == "yes" and "2/2" in capsys.readouterr().err


def test_what_would_change_a_result_is_refused_by_name(llm, tiny):
    for error, name, call in (
        (StartError, "enable_lora", lambda: LLM(tiny, enable_lora=True)),
        (StartError, "load_format", lambda: LLM(tiny, load_format="dummy")),
        (TypeError, "max_model_length", lambda: LLM(tiny, max_model_length=9)),
        (RequestError, "best_of", lambda: SamplingParams(best_of=3)),
        (RequestError, "lora_request", lambda: llm.generate("a", lora_request=object())),
        (RequestError, "prompt 1: .* context", lambda: llm.generate([[1], [1] * 2000])),
        (
            RequestError,
            "prompt 1: messages.0.role",
            lambda: llm.chat([user("a"), [{"content": "a"}]]),
        ),
    ):
        with pytest.raises(error, match=name):
            call()


def test_threads_get_their_own_results(llm):
    prompts = [random_tokens(5, seed) for seed in range(24)]
    expected = [result.outputs for result in llm.generate(prompts, GREEDY)]
    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(lambda ids: llm.generate(ids, GREEDY)[0].outputs, prompts)] == expected


def test_a_forked_child_is_told_to_spawn(llm):
    def child():
        with pytest.raises(RuntimeError, match="spawn"):
            llm.generate("a")

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


def test_json_that_a_stop_cuts_short_is_not_finished(tiny):
    params = SamplingParams(structured_outputs={"json": {"const": [1, 2]}}, stop=",")
    [output] = eager(tiny).generate("a", params)[0].outputs
    assert (output.text, output.finish_reason, output.stop_reason) == ("[1", "length", ",")
