import asyncio

from actors.status_monitor import SharedPoll


def test_only_the_first_to_ask_waits_for_a_hung_call():
    async def scenario():
        poll, calls = SharedPoll(), []

        async def hang():
            calls.append("status")
            await asyncio.Event().wait()

        async with asyncio.timeout(2):
            for _ in range(100):
                poll.start(hang)
                assert not await poll.wait(0.05)
        return calls

    assert asyncio.run(scenario()) == ["status"]
