"""What a sandbox ran."""

from sandkeeper.console.visit import State, Visit


async def show(visit: Visit) -> State:
    box = await visit.sandbox()
    return {"page": visit.page_of([command.info for command in reversed(await box.list_commands())])}
