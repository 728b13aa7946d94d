"""An `Auth` that keeps users apart, as LangGraph's guides set one up."""

from langgraph_sdk import Auth


def owner_auth(*, store=True):
    """The Authorization header is the user's name."""
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        return authorization

    @auth.on
    async def own(ctx, value):
        value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return {"owner": ctx.user.identity}

    async def own_namespace(ctx, value):
        value["namespace"] = (ctx.user.identity, *value["namespace"])

    if store:
        auth.on.store(own_namespace)
    return auth


def signed_in(client, *names):
    return [client.connect(headers={"authorization": name}) for name in names]
