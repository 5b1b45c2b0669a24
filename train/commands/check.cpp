#include <iostream>

#include "core/log.h"
#include "data/files/json.h"
#include "train/commands/commands.h"
#include "train/loop/loop.h"
#include "train/run/pretrained/pretrained.h"

namespace heed {

int check_command(const Arguments& arguments) {
  using nlohmann::ordered_json;
  Config config = load_config(arguments.target, arguments.overrides);
  const Hardware hardware = choose_hardware(config.run);
  const std::unique_ptr<Task> task = prepare_training(config);
  const MemoryPlan plan = plan_memory(config, hardware, task->model_spec(), Purpose::training);
  if (!config.from.empty()) check_pretrained(config, *task);

  ordered_json attention = ordered_json::array();
  for (const AttentionReport& report : plan.attention) {
    ordered_json layer = attention_json(report.options);
    layer["name"] = report.name;
    const auto& [forward, reason, backward] = report.kernel;
    layer["kernel"] = forward;
    layer["backward_kernel"] = backward.empty() ? forward : backward;
    layer["reason"] = report.note + (report.note.empty() || reason.empty() ? "" : "; ") + reason;
    attention.push_back(layer);
  }
  note("Training would run on " + hardware.description);
  std::cout << json_text(ordered_json{{"config", config_json(config)},
                                      {"data", task->describe_data()},
                                      {"steps", config.train.steps},
                                      {"parameters", plan.parameters},
                                      {"device", message(hardware.device)},
                                      {"precision", hardware.precision},
                                      {"micro_batch", plan.pass_size},
                                      {"recompute", plan.recompute},
                                      {"memory_bytes", plan.bytes},
                                      {"attention", attention}});
  return 0;
}

}  // namespace heed
