"""The explorer in Chromium, against real servers."""

import json
import os
import re
import shutil
import subprocess

import pytest
from encoder_models import create_encoder_checkpoint
from playwright.sync_api import expect, sync_playwright
from server_process import GPT2, SMOL

pytestmark = pytest.mark.slow

ANIMAL_PROMPT = "The animal didn't cross the street because it was too tired"
MARKUP_PROMPT = "<img src=x onerror=alert(1)></textarea> it's $(echo run) `id` \\n 猫追老鼠 🙂"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need `chromium` on PATH."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error or a violation of the content security policy."""
    with browser.new_context(
        viewport={"width": 1440, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
    ) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
    assert not errors


def open_explorer(page, server):
    """The page runs an example on load. A test's own input aborts that run."""
    page.goto(str(server.base_url))
    expect(page.get_by_role("button", name="Run")).to_be_enabled()


def wait_until_idle(page):
    expect(page.locator("#status")).to_contain_text("tokens in")
    expect(page.locator("#head-detail")).to_have_attribute("aria-busy", "false")


def submit_prompt(page, prompt, max_tokens):
    page.get_by_label("Prompt", exact=True).last.fill(prompt)
    page.get_by_label("New tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Run").click()


def select_head(page, name):
    wait_until_idle(page)
    page.get_by_label(f"Head {name}", exact=True).click()
    wait_until_idle(page)


def run_copied_command(page, button, **environment):
    page.locator(button).click()
    expect(page.locator("#curl-title")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    page.get_by_role("button", name="Close").click()
    process = subprocess.run(["sh", "-c", command], capture_output=True, check=True, env=os.environ | environment)
    return command, json.loads(process.stdout)


def test_hovering_over_a_token_highlights_its_top_columns(page, serve):
    open_explorer(page, serve(GPT2))
    expect(page.get_by_label("Chat")).to_be_disabled()
    submit_prompt(page, ANIMAL_PROMPT, 0)
    select_head(page, "4.3")
    tokens = page.locator("#tokens span")
    tokens.nth(8).hover()
    expect(page.locator("#selection-info")).to_contain_text("it looks at animal 85%")
    intensities = tokens.evaluate_all("spans => spans.map(span => Number(span.style.getPropertyValue('--intensity')))")
    assert intensities.index(max(intensities)) == 1
    assert intensities[9:] == [0, 0, 0]
    page.locator("#tokens").press("ArrowRight")
    expect(page.locator("#selection-info")).to_contain_text("was looks at")

    # The brightest pixel of the row is the same cell, and hovering over it shows the same weight.
    box = page.locator("#heatmap").bounding_box()
    y = (min(box["width"], box["height"]) - 66) * 8.5 / 12
    x = page.locator("#heatmap").evaluate(
        """(canvas, y) => {
            const pixels = canvas.getContext("2d").getImageData(0, y, canvas.width, 1).data;
            const green = pixels.filter((_, index) => index % 4 === 1);
            return green.indexOf(Math.max(...green));
        }""",
        y,
    )
    page.mouse.move(box["x"] + x + 3, box["y"] + y)
    expect(page.locator("#selection-info")).to_have_text("it → animal 85%")


def test_grid_sorts_by_a_statistic(page, serve):
    open_explorer(page, serve(GPT2))
    thumbnails = page.locator(".thumbnail")
    expect(thumbnails).to_have_count(144)
    page.get_by_label("Sort heads").select_option("previous")
    expect(thumbnails.first).to_have_attribute("title", "Head 4.11")
    values = [float(value) for value in page.locator(".thumbnail data").all_text_contents()]
    assert values == sorted(values, reverse=True)
    page.get_by_role("button", name="Highest first").click()
    expect(thumbnails.last).to_have_attribute("title", "Head 4.11")


def test_toggling_ablation_changes_and_restores_the_output(page, serve):
    server = serve(GPT2)
    open_explorer(page, server)
    wait_until_idle(page)
    request = {"prompt": page.locator("#prompt").input_value(), "max_tokens": 16}
    baseline, ablated = (
        server.post("/generate", json=request | {"ablate": heads}).json()["text"] for heads in ([], ["0.0"])
    )
    assert baseline != ablated
    assert page.locator("#output").text_content() == baseline

    select_head(page, "0.0")
    page.get_by_role("button", name="Switch off").click()
    wait_until_idle(page)
    assert page.locator("#output").text_content() == ablated
    assert page.locator("#baseline").text_content() == baseline
    common_prefix = ablated.removesuffix(page.locator("#output mark").text_content())
    assert baseline.startswith(common_prefix)
    assert baseline[len(common_prefix)] != ablated[len(common_prefix)]
    expect(page.locator(".thumbnail.ablated")).to_have_attribute("title", "Head 0.0")
    assert run_copied_command(page, "#curl-output")[1]["text"] == ablated

    page.get_by_label("Switch 0.0 on").click()
    wait_until_idle(page)
    assert page.locator("#output").text_content() == baseline
    expect(page.locator("#comparison")).to_be_hidden()


def test_prompt_is_escaped_in_the_dom_and_the_curl_command(page, serve):
    open_explorer(page, serve(GPT2))
    submit_prompt(page, MARKUP_PROMPT, 0)
    wait_until_idle(page)
    assert page.locator("#tokens").text_content() == MARKUP_PROMPT
    expect(page.locator("main img")).to_have_count(0)
    assert run_copied_command(page, "#curl-head")[1]["text"] == MARKUP_PROMPT


def test_responses_stay_small_for_1000_tokens(page, serve):
    open_explorer(page, serve(GPT2))
    responses = []
    page.on("response", lambda response: responses.append(response))
    submit_prompt(page, " one two three four five six seven eight nine ten" * 100, 0)
    select_head(page, "4.11")
    tokens = page.locator("#tokens span")
    expect(tokens).to_have_count(1000)
    tokens.nth(503).hover()
    expect(page.locator("#selection-info")).to_contain_text("four looks at three")
    sizes = [len(response.body()) for response in responses if not response.request.failure]
    assert 0 < max(sizes) < 3e6  # the full maps have 144 million values


def test_request_error_is_shown_and_generation_can_be_aborted(page, serve):
    open_explorer(page, serve(GPT2))
    submit_prompt(page, ANIMAL_PROMPT, 5000)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("1,?024"))
    submit_prompt(page, " one two three" * 4, 1000)
    expect(page.locator("#output")).to_contain_text("one two")  # part of the stream, long before its end
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#status")).to_have_text("Stopped")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_adding_a_turn_appends_the_output_to_the_chat(page, serve):
    server = serve(SMOL)
    open_explorer(page, server)
    page.get_by_label("Chat").check()
    page.get_by_label("Message").fill("Name a colour.")
    page.get_by_label("Message").press("Control+Enter")
    wait_until_idle(page)
    messages = [{"role": "user", "content": "Name a colour."}]
    expected = server.post("/generate", json={"messages": messages, "max_tokens": 16}).json()["text"]
    assert page.locator("#output").text_content() == expected
    expect(page.locator("#tokens")).to_contain_text("<|im_start|>user")
    page.get_by_role("button", name="Add a turn").click()
    contents = [field.input_value() for field in page.get_by_label("Message").all()]
    assert contents == ["Name a colour.", expected, ""]


def test_api_key_is_requested_and_omitted_from_the_curl_command(page, serve):
    page.goto(str(serve("distilbert/distilgpt2", "--api-key", "sesame").base_url))
    for error_text, key in ("needs an API key", "wrong"), ("rejected this API key", "sesame"):
        expect(page.get_by_role("alert")).to_contain_text(error_text)
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Use key").click()
    wait_until_idle(page)
    command, response = run_copied_command(page, "#curl-output", CLEARHEAD_API_KEY="sesame")
    assert "sesame" not in command
    assert response["text"] == page.locator("#output").text_content()


@pytest.mark.exhaustive
def test_encoder_maps_are_shown_without_generating(page, serve, tmp_path):
    open_explorer(page, serve(create_encoder_checkpoint(tmp_path, "bert")))
    select_head(page, "1.2")
    expect(page.get_by_label("New tokens")).to_be_disabled()
    expect(page.locator("#error")).to_be_hidden()


@pytest.mark.exhaustive
def test_encoder_decoder_is_reported_as_unsupported(page, serve, tmp_path):
    page.goto(str(serve(create_encoder_checkpoint(tmp_path, "t5")).base_url))
    expect(page.locator("#error")).to_contain_text("does not support encoder-decoders")
    expect(page.get_by_role("button", name="Run")).to_be_disabled()
