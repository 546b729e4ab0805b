"""The reasoning budget and `bad_words`, on the CPU with drafts and without."""

import pytest

SUM = [{"role": "user", "content": "Bo has 220 coins and gets 607 more. How many coins does Bo have?"}]
REPEAT = [{"role": "user", "content": "Repeat: rain green cloud tiger"}]
DRAFTS = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')


@pytest.fixture(params=[(), DRAFTS], ids=["plain", "drafts"])
def server(request, serve, deepseek_mini):
    return serve(deepseek_mini, *request.param)


def chat(server, messages=SUM, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 80, "return_token_ids": True}
    return server.post("/v1/chat/completions", body | fields)["choices"][0]


def tokenize(server, text):
    return server.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]


def ends_of(part, tokens):
    return [end for end in range(len(tokens) + 1) if tokens[:end][-len(part) :] == part]


def test_the_reasoning_is_closed_at_its_budget_and_the_answer_follows(server):
    free = chat(server)["token_ids"]
    (closer,) = tokenize(server, "</think>")
    length = free.index(closer)
    for budget in (0, 1, 2, 3, 4, 11, length - 1):
        choice = chat(server, thinking_token_budget=budget)
        assert choice["token_ids"][: budget + 1] == [*free[:budget], closer]
        assert choice["message"]["content"].strip()
    for budget in (-1, length, length + 1, length + 3, 10**12):
        assert chat(server, thinking_token_budget=budget)["token_ids"] == free


def test_every_api_takes_a_budget(server):
    expected = chat(server, thinking_token_budget=2)["message"]
    assert expected["reasoning"] == "0+"
    common = {"temperature": 0}
    thinking = {"type": "enabled", "budget_tokens": 2}
    thought, text = server.post("/v1/messages", common | {"messages": SUM, "max_tokens": 80, "thinking": thinking})[
        "content"
    ]
    assert (thought["thinking"], text["text"]) == (expected["reasoning"], expected["content"])
    body = common | {"input": SUM, "max_output_tokens": 80, "thinking_token_budget": 2}
    thought, text = (item["content"][0]["text"] for item in server.post("/v1/responses", body)["output"])
    assert (thought, text) == (expected["reasoning"], expected["content"])


def test_a_grammar_binds_after_a_budget_has_closed_the_reasoning(server):
    message = chat(server, thinking_token_budget=2, structured_outputs={"choice": ["Bo has 827."]})["message"]
    assert (message["reasoning"], message["content"]) == ("0+", "Bo has 827.")


def test_a_distant_budget_costs_no_drafts(launch, deepseek_mini):
    # A new server drafts until it has timed its steps, whatever it then finds.
    server = launch(deepseek_mini, *DRAFTS)
    chat(server, thinking_token_budget=70)
    drafted = server.metric("vllm:spec_decode_num_drafts_total")
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") >= drafted > 0


def test_a_bad_word_loses_its_last_token_and_no_other(server):
    free = chat(server, REPEAT, max_tokens=30)["token_ids"]
    for word in ("green", "green cloud"):
        banned = tokenize(server, f" {word}")
        tokens = chat(server, REPEAT, max_tokens=30, bad_words=[word, "unsaid"])["token_ids"]
        last = ends_of(banned, free)[0] - 1
        assert tokens[:last] == free[:last] and not ends_of(banned, tokens), word


def test_bad_words_narrow_a_grammar_and_give_way_to_a_budget(server):
    fields = {"thinking_token_budget": 0, "structured_outputs": {"regex": "1[23]"}}
    assert chat(server, bad_words=["12", "</think>"], **fields)["message"]["content"] == "13"
    assert chat(server, bad_words=["13"], **fields)["message"]["content"] == "12"
    status, text = server.request("/v1/chat/completions", {"messages": SUM, "bad_words": ["12", "13"]} | fields)
    assert status == 400 and "bad_words: leaves no token" in text
