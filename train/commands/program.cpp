// From main() to the command line, from exceptions to exit statuses, and the program's version.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "core/device.h"
#include "core/error.h"
#include "core/log.h"
#include "core/process.h"
#include "kernels/gpu/cudnn.h"
#include "train/commands/commands.h"
#include "train/ranks/process_group.h"

namespace heed {
namespace {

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

std::string version_text() {
  const std::string nccl = nccl_version();
  return message(
      "heed " HEED_VERSION "\nbuild: " HEED_BUILD "\nCUDA: " HEED_CUDA_BUILD "\ncuDNN: ", cudnn_version(),
      "\nNCCL: ", nccl.empty() ? "not in this build, or not found" : nccl, "\nGPUs: ", gpus_found());
}

}  // namespace heed
