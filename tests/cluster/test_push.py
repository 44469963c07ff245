import asyncio

from ascend_ray import wire
from ascend_ray.cluster.push import FrameListener
from ascend_ray.messages import Failure


def test_frames_are_read_only_after_the_secret():
    async def scenario():
        received, closed = [], asyncio.Queue()
        listener = FrameListener(lambda message, engine: received.append((message, engine)), closed.put_nowait)
        address = await listener.listen("127.0.0.1")

        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(bytes(32) + wire.pack(Failure("forged")))
        assert await reader.read() == b""
        writer.close()

        _, writer = await asyncio.open_connection(address.host, address.port)
        for byte in address.secret + wire.pack(Failure("real")):
            writer.write(bytes([byte]))
            await asyncio.sleep(0)
        writer.close()
        assert await closed.get() == 0
        assert received == [(Failure("real"), 0)]

    asyncio.run(scenario())
