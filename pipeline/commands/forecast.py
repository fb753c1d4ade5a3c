"""`draftloop forecast`: replays the suffix indexes on a log with replies, and reports the gain."""

from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.report_file import report_path
from pipeline.paths import check_model_path
from pipeline.traffic.request_log import RequestLog


def run(config: Config) -> None:
    requests = RequestLog("traffic", config.traffic, config.limit, batch_output=config.batch_output)
    if not requests.with_replies:
        raise UserError(
            f"{config.traffic} holds no reply to replay; `draftloop bench` times a log without any"
        )
    out = report_path(config.out or "forecast.json", [requests.path])
    check_model_path(config.model)

    # These take seconds to import, which the checks above need not wait for.
    from pipeline.forecast.curves import replay_log
    from pipeline.forecast.model import measure_costs, open_what_is_there, starting_drafter
    from pipeline.forecast.report import build_report, print_report, save_report
    from pipeline.learning.row_costs import find_row_costs
    from serving.spec_decode.cost_model import CostModel
    from training.export.servers import CPU_ROW_COSTS, GPU_ROW_COSTS

    model = open_what_is_there(config)
    curves = {"a GPU": GPU_ROW_COSTS, "a CPU": CPU_ROW_COSTS}
    if config.row_costs or config.upstream:
        curves = {"your server": tuple(find_row_costs(config, ()).seconds)}
    costs = {name: CostModel.of_first_rows(curve) for name, curve in curves.items()}
    if model.opened and (measured := measure_costs(config, model.opened)):
        costs.pop("a CPU", None)
        costs["this machine"] = measured

    replayed = replay_log(requests, model.served, config.draft, costs)
    report = build_report(replayed, costs, config.draft.max_rows)
    if not report["kinds"]:
        raise UserError("\n".join(["no reply could be replayed:", *requests.omissions()]))
    print_report(report)
    if model.opened:
        print(f"draftloop would also draft with {starting_drafter(config, model.opened)}.")
    print(f"Replayed {replayed.requests.most_common(1)[0][1]} replies.")
    for line in requests.omissions():
        print(line)
    print(f"Wrote {out} and {save_report(report, out)}")
