"""The routes of the hub's own accounts. A host that identifies reviewers itself has none of them."""

from urllib.parse import quote

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field

from agentdock_contracts import Contract

from ..access.passwords import MAX_LENGTH
from ..access.reviewers import SIGN_IN_SECONDS
from .callers import COOKIE, HubServices, refuse_forgery

router = APIRouter(tags=["Signing in"], dependencies=[Depends(refuse_forgery)])


class Credentials(Contract):
    name: str = Field(max_length=100)
    password: str = Field(max_length=MAX_LENGTH)


class FirstAccount(Credentials):
    token: str = Field(max_length=100)


@router.post("/sign-in", status_code=204)
async def sign_in(credentials: Credentials, request: Request, response: Response, hub: HubServices) -> None:
    """Set the cookie that the reviewers' routes need."""
    address = request.client.host if request.client else ""
    token = await hub.reviewers.sign_in(credentials.name, credentials.password, address=address)
    _set_cookie(request, response, token, SIGN_IN_SECONDS)


@router.post("/sign-out", status_code=204)
async def sign_out(request: Request, response: Response, hub: HubServices) -> None:
    """End this sign-in."""
    await hub.reviewers.sign_out(request.cookies.get(COOKIE, ""))
    _set_cookie(request, response, "", 0)


@router.post("/set-up", status_code=204)
async def set_up(account: FirstAccount, request: Request, response: Response, hub: HubServices) -> None:
    """Make the first account with the token that `agentdock-hub serve` printed, and sign in."""
    await hub.reviewers.set_up(account.token, account.name, account.password)
    await sign_in(account, request, response, hub)


def _set_cookie(request: Request, response: Response, token: str, seconds: int) -> None:
    response.set_cookie(
        COOKIE,
        token,
        max_age=seconds,
        path=quote(request.scope.get("root_path", "")) + "/api/v1",
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="strict",
    )
