"""What the model can do on a page."""

import re
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, Field

from agentdock import ImagePart, ToolError

from .text import cut

if TYPE_CHECKING:
    from playwright.async_api import Locator, Page

    from .tabs import Tabs

PAGE_CHARS = 30_000
NEEDS = {
    "open": ("url",),
    "allow": ("url",),
    "click": ("selector",),
    "fill": ("selector", "text"),
    "select": ("selector", "text"),
    "press": ("text",),
}
_SCROLLS = {"down": "0.9 * innerHeight", "up": "-0.9 * innerHeight", "bottom": "1e9", "top": "-1e9"}


class Step(BaseModel):
    action: Literal[
        "open",
        "snapshot",
        "click",
        "fill",
        "select",
        "press",
        "scroll",
        "screenshot",
        "get_text",
        "wait",
        "close",
        "allow",
    ]
    url: str | None = Field(None, max_length=8000, description="For open and allow: http or https.")
    selector: str | None = Field(
        None,
        min_length=1,
        description="A ref from the latest snapshot, such as `e12`, or CSS, or `text=Sign in`.",
    )
    text: str | None = Field(
        None,
        description="For fill, the value; select, the option; press, a key such as Enter; wait, the text to "
        "wait for; scroll: down, up, top or bottom.",
    )
    offset: int = Field(0, ge=0, description="For snapshot and get_text: the character to start from.")


async def look(page: "Page", step: Step) -> str | ImagePart:
    element = page.locator(_selector(step.selector or "body"))
    if step.action == "screenshot":
        return ImagePart(data=await (element if step.selector else page).screenshot(), media_type="image/png")
    text = await (element.aria_snapshot(mode="ai") if step.action == "snapshot" else element.inner_text())
    return cut(text[step.offset :], PAGE_CHARS, f"Continue with offset={step.offset + PAGE_CHARS}.")


async def act(tabs: "Tabs", step: Step) -> None:
    if step.action == "open":
        await tabs.go_to(str(step.url))
    elif step.action == "allow":
        await tabs.reload()
    elif step.selector:
        await _act_on(tabs.pages[-1].locator(_selector(step.selector)), step.action, step.text or "")
    else:
        await _act_in(tabs.pages[-1], step.action, step.text or "")


async def _act_on(element: "Locator", action: str, text: str) -> None:
    match action:
        case "click":
            await element.click()
        case "fill":
            await element.fill(text)
        case "select":
            await element.select_option(text)
        case "press":
            await element.press(text)
        case "scroll":
            await element.scroll_into_view_if_needed()
        case "wait":
            await (element.filter(has_text=text) if text else element).first.wait_for()


async def _act_in(page: "Page", action: str, text: str) -> None:
    match action:
        case "press":
            await page.keyboard.press(text)
        case "scroll":
            if (distance := _SCROLLS.get(text or "down")) is None:
                raise ToolError(f"scroll needs a selector, or as text one of: {', '.join(_SCROLLS)}.")
            await page.evaluate(f"scrollBy({{top: {distance}, behavior: 'instant'}})")
        case "wait":
            await (page.get_by_text(text).first.wait_for() if text else page.wait_for_load_state())


def _selector(given: str) -> str:
    return f"aria-ref={given}" if re.fullmatch(r"(f\d+)?e\d+", given) else given
