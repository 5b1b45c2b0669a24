// From main() to a command, from exceptions to exit statuses, and the program's version.
#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cctype>
#include <csignal>
#include <iostream>

#include "core/device.h"
#include "core/error.h"
#include "core/log.h"
#include "core/process.h"
#include "core/text.h"
#include "data/files/find.h"
#include "kernels/gpu/cudnn.h"
#include "train/commands/commands.h"
#include "train/config/load.h"
#include "train/ranks/process_group.h"

namespace heed {
namespace {

void add_gpu_options(CLI::App& app, Arguments& arguments) {
  const auto add = [&](const char* name, std::optional<std::string>& value, const char* type,
                       const char* purpose) {
    const auto read = [name, &value, &arguments](const std::string& text) {
      value = text;
      arguments.passed_on.insert(arguments.passed_on.end(), {name, text});
    };
    app.add_option_function<std::string>(name, read, purpose)->type_name(type);
  };
  add("--gpus", arguments.gpus, "N|all", "Train on that many GPUs, with a process for each");
  add("--devices", arguments.devices, "0,2", "Train on these GPUs");
}

void add_training_options(CLI::App& app, Arguments& arguments) {
  add_gpu_options(app, arguments);
  app.add_flag("--overwrite", arguments.overwrite, "Remove the run that is in run.dir and start anew");
  app.add_flag("--profile", arguments.profile,
               "Train nothing lasting, and print a step's time and memory by op");
  const auto add_step = [&app](const char* name, auto& step, int64_t least, const char* purpose) {
    // CLI11 would read 010 as 8.
    const auto read = [name, least, &step](const std::string& text) {
      step = spelled_number<int64_t>(text).value_or(-1);
      require(step >= least, name, " takes a step from ", least, " up, not '", text, "'");
    };
    return app.add_option_function<std::string>(name, read, purpose);
  };
  add_step("--stop-after", arguments.stop_after, 1, "Save and stop at step N, on the same schedule")
      ->type_name("N");
  add_step("--rewind", arguments.rewind, 0,
           "Go on from the newest checkpoint at or before STEP; the optimizer's keys and the seed may change")
      ->type_name("STEP")
      ->excludes("--overwrite")
      ->excludes("--profile");
}

void add_check_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--gpus", arguments.gpus,
                 "Plan for that many GPUs of run.memory each, which need not be here")
      ->type_name("N|all");
}

void add_eval_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--split", arguments.split, "The split to score: validation by default")
      ->check(CLI::IsMember({"validation", "test"}));
  app.add_option("--output", arguments.output, "Also write each example's result to this file, as CSV")
      ->type_name("FILE");
}

void add_predict_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--output", arguments.output, "Write the result to this file")->type_name("FILE");
}

void add_best_over(CLI::App& app, Arguments& arguments) {
  app.add_option("--best-over", arguments.best_over, "Keep only each row's best value of this key")
      ->type_name("KEY")
      ->allow_extra_args(false);
}

void add_report_options(CLI::App& app, Arguments& arguments) {
  app.add_option("--output", arguments.output, "Write the page, its table and its charts to this folder")
      ->type_name("DIR");
  add_best_over(app, arguments);
}

void add_compare_options(CLI::App& app, Arguments& arguments) {
  add_gpu_options(app, arguments);
  app.add_flag("--overwrite", arguments.overwrite, "Start every run anew");
  add_best_over(app, arguments);
  const auto equal = [&arguments](const std::string& what) {
    require(what == "parameters", "--equal takes the word parameters, not '", what, "'");
    arguments.equal_parameters = true;
  };
  app.add_option_function<std::string>("--equal", equal,
                                       "Set model.mlp_width so that all have the first's count")
      ->type_name("parameters");
  app.add_flag("--parallel", arguments.parallel,
               "Train side by side: a run on each GPU, or on each --gpus N");
}

struct Command {
  std::string_view name;
  std::string_view target;
  bool takes_input;
  std::string_view purpose;
  void (*add_options)(CLI::App&, Arguments&);
  int (*run)(const Arguments&);
  std::string_view examples;
};

// The first has no name: it is meant when the first word names no other.
constexpr std::array<Command, 7> kCommands = {{
    {"", "CONFIG", false, "Trains, or resumes the run that is in run.dir.", add_training_options,
     train_command, R"(
  train books.yaml                         trains into runs/books; after an interruption it resumes
  train books.yaml model.attention=full    a second run, beside the first
  train books.yaml --rewind 4000 lr=3e-4   undoes a bad stretch, and goes on with a lower rate
  train books.yaml --profile               shows where a step's time goes

A first config needs only a task and its data:
  task: language
  data: {path: my-books/})"},
    {"check", "CONFIG", false, "Reads the config and the data, trains nothing, and reports as JSON.",
     add_check_options, check_command, R"(
  train check books.yaml                   every key's value, the data, the memory and each layer's kernel
  train check books.yaml model.layers=12   whether a larger model fits, and else the smallest change that would
  train check books.yaml --gpus 8 run.memory=80GB   the same for a node that is not here)"},
    {"eval", "RUN", false, "Scores the best checkpoint on a split, or on all of data.path=FILE.",
     add_eval_options, eval_command, R"(
  train eval runs/books                    the validation split
  train eval runs/books --split test
  train eval runs/books data.path=new.txt  all of other data
  train eval runs/books context=256,1024   a score for each context
  train eval runs/books --output t.csv     also each token's log-probability)"},
    {"predict", "RUN", true,
     "Continues a prompt, forecasts past the end of a CSV, or labels or encodes images and videos.",
     add_predict_options, predict_command, R"(
  train predict runs/books "Once upon a" predict.tokens=500
  train predict runs/load latest.csv --output forecast.csv
  train predict runs/pets photos/

An INPUT that looks like an option or key=value goes last, after --.)"},
    {"compare", "CONFIG", false, "Trains a run for each combination of key=a,b,c, then prints one table.",
     add_compare_options, compare_command, R"(
  train compare books.yaml 'model.attention=flash,{kind: flash, window: 16},lightning'
  train compare books.yaml optimizer.lr=1e-3,3e-3 run.seed=0,1,2       the mean over three seeds
  train compare books.yaml attention=flash,lightning lr=1e-3,3e-3,1e-2 --best-over lr --equal parameters

The same command resumes it. compare.json, report.html, report.csv and figures/ lie beside the runs.)"},
    {"report", "RUN...", false, "Makes one table and one page of runs that exist.", add_report_options,
     report_command, R"(
  train report runs/books runs/books-attention_lightning --output study
  train report runs --best-over lr --output study         all runs in a folder
  train report runs context=128,512 --output study        scores them again at each context)"},
    {"export", "RUN DIR", false, "Writes the best checkpoint of a language model as a Hugging Face folder.",
     nullptr, export_command, R"(
  train export runs/books books-model      for AutoModelForCausalLM.from_pretrained)"},
}};

bool takes_folder(const Command& command) { return command.target.ends_with(" DIR"); }

std::string usage(const Command& command) {
  return message("train ", command.name, command.name.empty() ? "" : " ", command.target,
                 command.takes_input ? " [INPUT]" : "", takes_folder(command) ? "" : " [key=value ...]");
}

std::string overview() {
  std::string text = "Other commands, each with its own --help:\n";
  for (const Command& command : kCommands) {
    if (!command.name.empty()) text += message("  ", usage(command), "\n      ", command.purpose, "\n");
  }
  return text +
         "\nkey=value overrides a key of the config, and its value is YAML. `train check` lists the keys.";
}

bool is_override(const std::string& word) {
  const size_t key_end =
      word.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.");
  return key_end != 0 && key_end != std::string::npos && word[key_end] == '=';
}

// "- item", "-5" and "---" are text.
bool is_option(const std::string& word) {
  const size_t dashes = word.find_first_not_of('-');
  return (dashes == 1 || dashes == 2) && std::isalpha(static_cast<unsigned char>(word[dashes])) != 0;
}

[[noreturn]] void refuse_option(const Command& command, const CLI::App& app, const std::string& word) {
  std::vector<std::string> known;
  for (const CLI::Option* option : app.get_options()) known.push_back(option->get_name());
  refuse("unknown option '", word, "': the nearest is ", nearest_word(word, known),
         command.takes_input ? ". An INPUT that looks like one goes last, after --" : "");
}

void refuse_if_mistyped_command(const std::string& word) {
  if (word.find_first_of("./") != std::string::npos || is_there(word)) return;
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    require(word != command.name || word.empty(), "the command must come first: ", usage(command));
    if (!command.name.empty()) names.emplace_back(command.name);
  }
  refuse("'", word, "' is neither a command nor a config file. The nearest command is '",
         nearest_word(word, names), "', and train --help lists them all");
}

// Sorts the words that are no options. The `literal` ones came after "--".
void read_operands(const Command& command, const CLI::App& app, const std::vector<std::string>& literal,
                   Arguments& arguments) {
  std::vector<std::string> operands;
  for (const std::string& word : app.remaining()) {
    if (is_option(word)) refuse_option(command, app, word);
    const bool overrides = is_override(word) && !(operands.empty() && is_there(word));
    (overrides ? arguments.overrides : operands).push_back(word);
  }
  operands.insert(operands.end(), literal.begin(), literal.end());

  require(!operands.empty() && !operands[0].empty(), command.target, " is missing. Usage: ", usage(command),
          "; --help says more");
  if (command.name.empty()) refuse_if_mistyped_command(operands[0]);
  if (command.target.ends_with("...")) {
    arguments.runs = operands;
    return;
  }
  const size_t most = command.takes_input || takes_folder(command) ? 2 : 1;
  if (operands.size() > most) {
    refuse("unexpected argument '", operands[most], "'. Usage: ", usage(command),
           ", with quotes around a glob and around anything that holds a space");
  }
  arguments.target = operands[0];
  if (operands.size() > 1) arguments.input = operands[1];
}

// If a standard stream is closed, the first file opened would take its number and receive its text.
void fill_closed_streams() {
  int descriptor = 0;
  while (descriptor >= 0 && descriptor <= STDERR_FILENO) descriptor = open("/dev/null", O_RDONLY);
  close(descriptor);
}

Ending report(const char* text, int status) {
  note(message("error: ", text));
  return {status, text};
}

std::string gpus_found() {
  try {
    if (gpu_count() == 0) return "none found";
    const GpuInfo gpu = gpu_info();
    return message(gpu_count(), " found, the first a ", gpu.name, " (sm_", gpu.arch, ")");
  } catch (const Error& error) {
    return error.what();
  }
}

std::string version_text() {
  const std::string nccl = nccl_version();
  return message(
      "heed " HEED_VERSION "\nbuild: " HEED_BUILD "\nCUDA: " HEED_CUDA_BUILD "\ncuDNN: ", cudnn_version(),
      "\nNCCL: ", nccl.empty() ? "not in this build, or not found" : nccl, "\nGPUs: ", gpus_found());
}

int run_command_line(std::vector<std::string> words) {
  Arguments arguments = {.words = words};
  const auto* named = std::find_if(kCommands.begin() + 1, kCommands.end(), [&](const Command& command) {
    return !words.empty() && words[0] == command.name;
  });
  const Command& command = named == kCommands.end() ? kCommands.front() : *named;
  if (!command.name.empty()) words.erase(words.begin());

  const auto dashes = std::find(words.begin(), words.end(), "--");
  const std::vector<std::string> literal(dashes == words.end() ? dashes : dashes + 1, words.end());
  words.erase(dashes, words.end());

  CLI::App app(std::string(command.purpose), usage(command));
  app.allow_extras();  // as positionals, CLI11 would take a prompt such as "[a, b]" for a list
  app.set_version_flag("--version", version_text, "Name the build, and the libraries and GPUs that it finds");
  if (command.add_options != nullptr) command.add_options(app, arguments);
  app.footer(message("Examples:", command.examples, command.name.empty() ? "\n\n" + overview() : ""));
  try {
    std::reverse(words.begin(), words.end());  // CLI11 takes them from the back
    app.parse(words);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    refuse(error.what(), ". Usage: ", usage(command), "; --help says more");
  }
  read_operands(command, app, literal, arguments);
  return command.run(arguments);
}

}  // namespace

Ending run_to_the_end(std::vector<std::string> words) {
  try {
    std::cout.exceptions(std::ios::badbit);
    const int status = run_command_line(std::move(words));
    std::cout.flush();
    return {status};
  } catch (const InputError& error) {
    return report(error.what(), kRefused);
  } catch (const std::bad_alloc&) {
    return report("out of memory", kFailed);
  } catch (const std::exception& error) {
    if (!std::cout.bad()) return report(error.what(), kFailed);
    std::cout.exceptions(std::ios::goodbit);
    // A reader such as `head` may leave when it has seen enough, which needs no message.
    return wrote_to_closed_pipe() ? Ending{kSignalStatus + SIGPIPE}
                                  : report("cannot write to standard output", kFailed);
  }
}

int run_program(int argc, char** argv) {
  fill_closed_streams();
  handle_signals();
  return run_to_the_end({argv + 1, argv + argc}).status;
}

}  // namespace heed
