"""Anthropic's own Python client against a mini model."""

import json

import anthropic
import pytest

SUM = [{"role": "user", "content": "Bo has 220 coins and gets 607 more. How many coins does Bo have?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Quito?"}]
TOOLS = [{"name": "get_weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}]


@pytest.fixture
def client(serve, deepseek_mini):
    server = serve(deepseek_mini, "--served-model-name", "mini", "--api-key", "secret")
    return anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0, _strict_response_validation=True)


def both_ways(client, **fields):
    """The whole reply, after checking that the stream adds up to the same."""
    fields = {"model": "mini", "max_tokens": 200, "extra_body": {"temperature": 0}} | fields
    whole = client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()

    def content(message):
        blocks = [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert content(streamed) == content(whole)
    return whole


def test_thinking_comes_before_the_text(client):
    message = both_ways(client, messages=SUM)
    thinking, text = message.content
    assert (thinking.thinking.strip(), text.text) == ("0+7+0=07, 2+0+0=02, 2+6+0=08", "Bo has 827 coins.\n#### 827")
    assert message.stop_reason == "end_turn"
    counted = client.messages.count_tokens(model="mini", messages=SUM).input_tokens
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted == 28


def test_each_way_to_end_is_reported(client):
    assert both_ways(client, messages=SUM, max_tokens=3).stop_reason == "max_tokens"
    message = both_ways(client, messages=SUM, stop_sequences=[" coins"])
    assert (message.content[-1].text, message.stop_reason) == ("Bo has 827", "stop_sequence")
    assert message.stop_sequence == " coins"


@pytest.mark.parametrize("choice", [{"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "get_weather"}])
def test_a_tool_is_called_and_its_result_is_used(client, choice):
    message = both_ways(client, messages=WEATHER, tools=TOOLS, tool_choice=choice)
    call = message.content[-1]
    assert (call.name, call.input, message.stop_reason) == ("get_weather", {"city": "Quito"}, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "14"}]}
    history = [*WEATHER, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert both_ways(client, messages=history, tools=TOOLS).content[-1].text == "It is 14 degrees in Quito."


def test_the_system_text_counts_but_a_billing_line_does_not(client):
    def count(*texts):
        system = [{"type": "text", "text": text} for text in texts]
        return client.messages.count_tokens(model="mini", messages=SUM, system=system).input_tokens

    assert count() < count("Be brief.") == count("x-anthropic-billing-header: 1", "Be brief.")


def test_the_model_is_listed(client):
    assert list(client.models.list()) == [client.models.retrieve("mini")]


def test_a_reply_follows_a_schema(client):
    config = {"format": {"type": "json_schema", "schema": {"enum": ["red", "blue"]}}}
    assert json.loads(both_ways(client, messages=SUM, output_config=config).content[-1].text) in ("red", "blue")


def test_refusals_are_in_anthropic_s_shape(client):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(model="mini", messages=[], max_tokens=1)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").messages.create(model="mini", messages=SUM, max_tokens=1)
    assert refusal.value.body["error"]["type"] == "authentication_error"
