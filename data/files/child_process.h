// Starting other processes, never through a shell. A failure throws "cannot start NAME: ...".
#pragma once

#include <sys/types.h>

#include <array>
#include <functional>
#include <string>
#include <vector>

namespace heed {

// Runs `body` in a fork, which exits with its result and is killed if the calling thread ends first.
pid_t start_fork(const std::string& name, const std::function<int()>& body);
// Likewise for the program at the path words[0].
pid_t start_program(const std::string& name, std::vector<std::string> words);

struct ProgramOutput {
  bool is_installed = false, has_succeeded = false;
  std::string text, errors;
};

// Runs a program from the PATH to its end, without input. It copies no memory, so it suits a loader's
// threads. With `take`, that gets the output as it comes, and `text` stays empty.
ProgramOutput output_of(std::vector<std::string> words,
                        const std::function<void(std::string_view)>& take = {});

// heed-convert, as a word of a command for the user to run.
std::string converter_word();

std::array<int, 2> make_pipe(const std::string& name);  // for the process of that name

// All that a pipe gives until it ends or, if it does not block, until it is empty. Closes it.
std::string drain_pipe(int descriptor);

}  // namespace heed
