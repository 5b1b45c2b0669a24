#include "data/files/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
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
int spawn(pid_t& child, char* const* arguments, int output, int errors) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, errors, STDERR_FILENO);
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

void read_to_end(int descriptor, const std::function<void(std::string_view)>& take) {
  std::array<char, 1 << 16> block = {};
  for (ssize_t got = 0; (got = TEMP_FAILURE_RETRY(read(descriptor, block.data(), block.size()))) > 0;)
    take({block.data(), static_cast<size_t>(got)});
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

ProgramOutput output_of(std::vector<std::string> words, const std::function<void(std::string_view)>& take) {
  const int errors = memfd_create("errors", MFD_CLOEXEC);  // A second pipe could fill up unread.
  if (errors < 0) fail_to_start(words[0], errno);
  const std::array ends = make_pipe(words[0]);
  pid_t child = 0;
  const int error = spawn(child, argv_of(words).data(), ends[1], errors);
  close(ends[1]);
  ProgramOutput output = {.is_installed = error != ENOENT};
  std::exception_ptr failure;
  try {
    read_to_end(ends[0], [&](std::string_view bytes) { take ? take(bytes) : void(output.text += bytes); });
  } catch (...) {
    failure = std::current_exception();
  }
  close(ends[0]);  // which ends a child that has more to write
  int status = -1;
  if (error == 0) TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  output.has_succeeded = status == 0;
  lseek(errors, 0, SEEK_SET);
  output.errors = drain_pipe(errors);
  if (failure) std::rethrow_exception(failure);
  if (error != 0 && error != ENOENT) fail_to_start(words[0], error);
  return output;
}

std::string converter_word() {
  const auto beside = std::filesystem::path(program_invocation_name).parent_path() / "heed-convert";
  return shell_word(exists(beside) ? beside.native() : beside.filename().native());
}

std::array<int, 2> make_pipe(const std::string& name) {
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_to_start(name, errno);
  return ends;
}

std::string drain_pipe(int descriptor) {
  std::string text;
  read_to_end(descriptor, [&](std::string_view bytes) { text += bytes; });
  close(descriptor);
  return text;
}

}  // namespace heed
