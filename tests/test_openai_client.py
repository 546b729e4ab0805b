"""OpenAI's own Python client against the mini models."""

import json

import openai
import pydantic
import pytest

SUM = [{"role": "user", "content": "Bo has 220 coins and gets 607 more. How many coins does Bo have?"}]
ANSWER = "Bo has 827 coins.\n#### 827"
WORKING = "0+7+0=07, 2+0+0=02, 2+6+0=08"
WEATHER = [{"role": "user", "content": "What is the weather in Zürich?"}]
FUNCTION = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
GREEDY = {"model": "mini", "temperature": 0}


# The client calls text completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def connect(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0)


@pytest.fixture
def deepseek(serve, deepseek_mini):
    return connect(serve(deepseek_mini, "--served-model-name", "mini", "--api-key", "secret"))


@pytest.fixture
def mixtral(serve, mixtral_mini):
    return connect(serve(mixtral_mini, "--served-model-name", "mini"))


@pytest.fixture(params=["deepseek", "mixtral"])
def client(request):
    return request.getfixturevalue(request.param)


def test_the_model_is_listed(deepseek, deepseek_mini):
    (model,) = deepseek.models.list()
    assert (model.id, model.root) == ("mini", str(deepseek_mini))


def test_reasoning_is_apart_from_the_answer_streamed_or_not(deepseek):
    reply = deepseek.chat.completions.create(messages=SUM, **GREEDY)
    message = reply.choices[0].message
    assert (message.content, message.reasoning.strip(), reply.choices[0].finish_reason) == (ANSWER, WORKING, "stop")

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = deepseek.chat.completions.create(messages=SUM, **options, **GREEDY)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == ANSWER
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == message.reasoning
    assert (last.choices, last.usage.total_tokens) == ([], reply.usage.total_tokens)


@pytest.mark.parametrize(
    ("choice", "finish"),
    [("auto", "tool_calls"), ("required", "tool_calls"), ({"type": "function", "function": FUNCTION}, "stop")],
)
def test_a_tool_is_called_and_its_result_is_used(client, choice, finish):
    with client.chat.completions.stream(messages=WEATHER, tools=TOOLS, tool_choice=choice, **GREEDY) as stream:
        streamed = stream.get_final_completion()
    whole = client.chat.completions.create(messages=WEATHER, tools=TOOLS, tool_choice=choice, **GREEDY)
    for reply in (streamed, whole):
        (call,) = reply.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Zürich"})
        assert reply.choices[0].finish_reason == finish

    history = [*WEATHER, whole.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "21"}]
    reply = client.chat.completions.create(messages=history, tools=TOOLS, **GREEDY)
    assert reply.choices[0].message.content.strip() == "It is 21 degrees in Zürich."


def test_a_reply_parses_into_a_class(client):
    class Total(pydantic.BaseModel):
        enough: bool

    reply = client.chat.completions.parse(messages=SUM, response_format=Total, max_tokens=300, **GREEDY)
    assert isinstance(reply.choices[0].message.parsed, Total)


def test_a_text_is_echoed_with_its_scores(client):
    reply = client.completions.create(prompt=["Repeat: 山川", "Bo has"], echo=True, logprobs=1, max_tokens=2, **GREEDY)
    assert reply.choices[0].text.startswith("Repeat: 山川") and reply.choices[1].text.startswith("Bo has")
    assert sum(len(choice.logprobs.tokens) for choice in reply.choices) == reply.usage.total_tokens
    scores = reply.choices[1].logprobs
    assert scores.token_logprobs[0] is None and scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())


def test_sampling_fields_act(mixtral):
    def tokens(max_tokens=12, **fields):
        reply = mixtral.completions.create(
            model="mini", prompt="Bo", max_tokens=max_tokens, extra_body=fields | {"return_token_ids": True}
        )
        return reply.choices[0].token_ids

    hot = {"temperature": 2, "ignore_eos": True}
    assert tokens(seed=1, **hot) == tokens(seed=1, **hot) != tokens(seed=2, **hot)
    assert set(tokens(allowed_token_ids=[300, 301], **hot)) <= {300, 301}
    assert tokens(logit_bias={"1": 100}) == [1]
    assert tokens(logit_bias={"1": 100}, min_tokens=3).index(1) == 3


def test_refusals_become_the_client_s_own_errors(deepseek):
    with pytest.raises(openai.BadRequestError) as refusal:
        deepseek.chat.completions.create(messages=SUM, model="mini", top_p=2)
    assert refusal.value.param == "top_p" and refusal.value.request_id
    with pytest.raises(openai.NotFoundError):
        deepseek.chat.completions.create(messages=SUM, model="another")
    with pytest.raises(openai.AuthenticationError):
        deepseek.with_options(api_key="wrong").models.list()


def test_a_response_has_reasoning_and_text_streamed_or_not(deepseek):
    with deepseek.responses.stream(input=SUM, **GREEDY) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    numbers = [event.sequence_number for event in events]
    assert numbers == list(range(len(events))) and events[0].type == "response.created"
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == ANSWER
    for response in (streamed, deepseek.responses.create(input=SUM[0]["content"], **GREEDY)):
        assert (response.status, response.output_text) == ("completed", ANSWER)
        assert response.output[0].content[0].text.strip() == WORKING
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    cut = deepseek.responses.create(input=SUM, max_output_tokens=3, **GREEDY)
    assert (cut.status, cut.incomplete_details.reason, cut.max_output_tokens) == ("incomplete", "max_output_tokens", 3)


def test_a_response_calls_a_tool_and_uses_its_result(client):
    tools = [{"type": "function", **FUNCTION}]
    with client.responses.stream(input=WEATHER, tools=tools, **GREEDY) as stream:
        streamed = stream.get_final_response()
    whole = client.responses.create(input=WEATHER, tools=tools, **GREEDY)
    for response in (streamed, whole):
        call = response.output[-1]
        assert (call.type, call.name, json.loads(call.arguments)) == (
            "function_call",
            "get_weather",
            {"city": "Zürich"},
        )

    history = [*WEATHER, *whole.output, {"type": "function_call_output", "call_id": call.call_id, "output": "21"}]
    reply = client.responses.create(input=history, tools=tools, **GREEDY)
    assert reply.output_text.strip() == "It is 21 degrees in Zürich."


def test_a_response_follows_a_schema(mixtral):
    text = {"format": {"type": "json_schema", "name": "colour", "schema": {"enum": ["red", "blue"]}}}
    assert json.loads(mixtral.responses.create(input=SUM, text=text, **GREEDY).output_text) in ("red", "blue")
