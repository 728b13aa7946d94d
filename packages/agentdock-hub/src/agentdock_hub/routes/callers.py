"""Who is calling. Clients have keys and reviewers have sign-ins, and neither serves for the other."""

from typing import Annotated, TypeAlias

from fastapi import Depends, Request
from fastapi.security import APIKeyCookie, HTTPAuthorizationCredentials, HTTPBearer

from ..access.keys import KEY
from ..attached.sources import ask, sources_for
from ..errors import HubError
from ..services import Services
from .viewer import Viewer

COOKIE = "agentdock_hub"
CSRF_HEADER = "X-Agentdock-Hub"

_bearer = HTTPBearer(scheme_name="Project key", auto_error=False)
cookie_scheme = APIKeyCookie(name=COOKIE, scheme_name="Reviewer's sign-in", auto_error=False)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


HubServices: TypeAlias = Annotated[Services, Depends(_services)]


async def _project(
    hub: HubServices, key: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> str:
    return await hub.keys.project_of(key.credentials if key else "")


async def refuse_forgery(request: Request) -> None:
    """Another site's page can send a reviewer's cookie, but can't hide where it is from.

    Nor can it add a header, which covers a browser that names no origin.
    """
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        foreign = site not in ("same-origin", "none")
    else:
        foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if foreign:
        raise HubError(403, "cross_site", "The request comes from another site.")
    if request.method not in ("GET", "HEAD") and CSRF_HEADER not in headers:
        raise HubError(403, "cross_site", f"A request that changes something needs the header {CSRF_HEADER}.")


async def identify(request: Request, hub: HubServices) -> Viewer:
    # Checked here, because a host's function may accept anyone who can reach it.
    if KEY.search(request.headers.get("authorization", "")):
        raise HubError(403, "not_a_reviewer", "A project's key can report, but not review.")
    if hub.reviewer_for:
        reviewer = await ask(hub.reviewer_for, request)
    else:
        reviewer = await hub.reviewers.signed_in_with(request.cookies.get(COOKIE, ""))
    if reviewer is None and hub.reviewer_for:
        raise HubError(401, "not_admitted", "Sign in to the application that this hub is part of.")
    if reviewer is None:
        raise HubError(401, "not_signed_in", "Sign in first.")
    return Viewer(reviewer=reviewer, sources=await sources_for(reviewer, hub.agents))


async def _viewer(request: Request, hub: HubServices) -> Viewer:
    viewer = await identify(request, hub)
    await hub.mirror.refresh(viewer.sources.values())
    return viewer


KeyProject: TypeAlias = Annotated[str, Depends(_project)]
Viewing: TypeAlias = Annotated[Viewer, Depends(_viewer)]
