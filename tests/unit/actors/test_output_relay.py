import asyncio
from dataclasses import replace

from actors.replicas import output_relay
from actors.replicas.output_relay import RelaySender
from serving.core.outputs import RequestOutput


def test_only_a_sender_with_the_secret_is_heard():
    async def received_ids():
        outputs = asyncio.Queue()
        async with output_relay.listen("127.0.0.1", outputs.put_nowait) as address:
            stranger = await RelaySender.connect(replace(address, secret=bytes(32)))
            stranger.send(RequestOutput("forged"))
            await stranger.wait_closed()
            replica = await RelaySender.connect(address)
            replica.send(RequestOutput("a"))
            replica.send(RequestOutput("b"))
            received = [await outputs.get(), await outputs.get()]
        await replica.wait_closed()
        return [output.id for output in received]

    assert asyncio.run(asyncio.wait_for(received_ids(), 30)) == ["a", "b"]
