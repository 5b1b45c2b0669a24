#include <cmath>
#include <iostream>

#include "core/log.h"
#include "data/files/json.h"
#include "train/commands/trained.h"

namespace heed {

int eval_command(const Arguments& arguments) {
  const TrainedModel model(arguments);
  const bool other_data = model.is_overridden("data.path") && !arguments.split;
  const Split split = other_data || arguments.split == "test" ? Split::test : Split::validation;
  const std::unique_ptr<Task> task = other_data
                                         ? task_for_other_data(model.config, model.checkpoint.assets())
                                         : task_for_split(model.config, model.checkpoint.assets(), split);
  if (!other_data) {
    const auto change = model.checkpoint.first_change_in(*task);
    if (change) warn("this is not the data that the run had: " + *change);
    for (const ConfigDifference& each : run_differences(model.checkpoint.config().config, model.config)) {
      if (each.key == "data.split" || each.key == "data.validation" || each.key == "data.test")
        warn(each.key + " is not the run's own, so the score may count examples that it trained on");
    }
  }

  Engine engine(model.config, model.hardware, task->model_spec(), Purpose::inference);
  model.checkpoint.load_into(engine);
  note(message("Scoring step ", model.checkpoint.state().step, " on ",
               other_data ? "all of data.path" : "the " + arguments.split.value_or("validation") + " split",
               ", on ", model.hardware.description));
  const Evaluation evaluation = engine.evaluate(*task->dataset(split));
  if (!std::isfinite(evaluation.loss)) {
    throw Error(
        message("the loss is ", evaluation.loss, " in ", model.hardware.precision, ", so there is no score"));
  }
  std::cout << json_text(task->metrics(evaluation));
  return 0;
}

}  // namespace heed
