import asyncio
from dataclasses import replace

from actors.replicas import output_relay
from serving.core.outputs import RequestOutput


def test_only_a_sender_with_the_secret_is_heard():
    async def heard():
        events = asyncio.Queue()
        async with output_relay.listen("127.0.0.1", events.put_nowait) as address:
            await (stranger := output_relay.Relay()).connect(replace(address, secret=bytes(32)))
            stranger.send(RequestOutput("forged"))
            await stranger.closed()
            await (replica := output_relay.Relay()).connect(address)
            replica.send(RequestOutput("a")), replica.send(RequestOutput("b"))
            found = [(await events.get()).id for _ in range(2)]
        await replica.closed()
        return found

    assert asyncio.run(asyncio.wait_for(heard(), 30)) == ["a", "b"]
