"""`draftloop learn`: learns from a request log, for a later `serve` on the same home."""

from actors.cluster import ray_cluster
from conf.schema import Config
from pipeline.traffic import Traffic


def run(config: Config) -> None:
    traffic = Traffic("traffic", config.traffic, config.limit)
    from pipeline import stack, teaching  # seconds of imports, which a bad file need not wait for

    model = stack.open_model(config)

    async def learn(site: stack.Site) -> str:
        async with stack.start_server(config, model, site) as server:
            status = await teaching.teach(server, traffic, len(traffic), config, traffic.skip)
        return teaching.describe_learning(status)

    path = stack.home_path(config, model)
    with stack.open_site(config, model, path) as site, ray_cluster(config.ray.address):
        print(stack.run_until_signalled(learn(site)))
    print(f"Read {len(traffic)} requests and skipped {traffic.skipped}. Saved in {path}.")
