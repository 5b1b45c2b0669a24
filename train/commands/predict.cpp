#include <algorithm>
#include <iostream>

#include "train/commands/trained.h"

namespace heed {
namespace {

TrainedModel open_model(const Arguments& arguments) {
  try {
    return TrainedModel(arguments);
  } catch (const InputError& error) {
    const bool may_be_input =
        arguments.input.empty() && std::ranges::any_of(arguments.overrides, [&](const std::string& word) {
          return std::string_view(error.what()).find(word) != std::string_view::npos;
        });
    refuse(error.what(), may_be_input ? "\nAn INPUT that looks like key=value goes last, after --" : "");
  }
}

}  // namespace

int predict_command(const Arguments& arguments) {
  require(arguments.output != "", "--output '' must name a file");
  const TrainedModel model = open_model(arguments);
  if (arguments.output) require_not_a_source("--output", *arguments.output, arguments.input, model.config);
  const std::unique_ptr<Task> task = task_for_prediction(model.config, model.checkpoint.assets());
  Engine engine(model.config, model.hardware, task->model_spec(), Purpose::inference);
  model.checkpoint.load_into(engine);
  if (arguments.output) {
    task->predict_into(engine, arguments.input, *arguments.output);
  } else {
    task->predict(engine, arguments.input, std::cout);
  }
  return 0;
}

}  // namespace heed
