#include "data/files/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "core/error.h"
#include "core/log.h"
#include "core/process.h"

namespace heed {
namespace {

[[noreturn]] void fail_to_start(const std::string& name, int code) {
  throw Error(message("cannot start ", name, ": ", std::generic_category().message(code)));
}

std::vector<char*> argv_of(std::vector<std::string>& words) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  return arguments;
}

// The child gets a group of its own, so that Ctrl-C, after which the steps in flight go on, spares it.
int spawn(pid_t& child, char* const* arguments, int output) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t settings;
  posix_spawnattr_init(&settings);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&settings, &none);
  posix_spawnattr_setflags(&settings, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawnp(&child, arguments[0], &files, &settings, arguments, environ);
  posix_spawnattr_destroy(&settings);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

}  // namespace

pid_t start_fork(const std::string& name, const std::function<int()>& body) {
  const pid_t parent = getpid(), child = fork();
  if (child < 0) fail_to_start(name, errno);
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  _exit(getppid() == parent ? body() : kFailed);
}

pid_t start_program(const std::string& name, std::vector<std::string> words) {
  const std::vector<char*> arguments = argv_of(words);
  return start_fork(name, [&] {
    execv(arguments[0], arguments.data());
    return kFailed;
  });
}

ProgramOutput output_of(std::vector<std::string> words) {
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("cannot open a pipe to " + words[0]);
  pid_t child = 0;
  const int error = spawn(child, argv_of(words).data(), ends[1]);
  close(ends[1]);
  std::string text = drain_pipe(ends[0]);
  if (error == ENOENT) return {};
  if (error != 0) fail_to_start(words[0], error);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return {.is_installed = true, .has_succeeded = status == 0, .text = std::move(text)};
}

std::string converter_word() {
  const auto beside = std::filesystem::path(program_invocation_name).parent_path() / "heed-convert";
  return shell_word(exists(beside) ? beside.native() : beside.filename().native());
}

std::string drain_pipe(int descriptor) {
  std::string text;
  std::array<char, 1 << 16> block = {};
  for (ssize_t got = 0; (got = TEMP_FAILURE_RETRY(read(descriptor, block.data(), block.size()))) > 0;)
    text.append(block.data(), got);
  close(descriptor);
  return text;
}

}  // namespace heed
