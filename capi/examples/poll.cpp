// Asks yes-or-no questions, each on a thread of its own: poll MODEL QUESTION...

#include <future>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "kiln.h"

namespace {

void check(kiln_status status) {
  if (status != KILN_STATUS_OK) throw std::runtime_error(kiln_last_error());
}

template <class T>
using Owned = std::unique_ptr<T, void (*)(T *)>;

// Calls one of the functions whose last argument receives a handle.
template <class T, class Create, class... Arguments>
Owned<T> make(void (*free)(T *), Create create, Arguments... arguments) {
  T *handle;
  check(create(arguments..., &handle));
  return {handle, free};
}

std::string ask(const kiln_model *model, const char *question) {
  auto request = make(kiln_request_free, kiln_request_chat);
  check(kiln_request_add(request.get(), "user", question));
  check(kiln_request_set(request.get(), "regex", "Yes|No"));
  check(kiln_request_set(request.get(), "temperature", "0"));

  auto append = [](void *user, kiln_piece piece, const char *text, size_t length) noexcept {
    if (piece == KILN_PIECE_TEXT) static_cast<std::string *>(user)->append(text, length);
    return true;
  };
  std::string answer;
  kiln_finish finish;
  check(kiln_generate(model, request.get(), append, &answer, &finish));
  return answer;
}

}  // namespace

int main(int argc, char **argv) try {
  if (argc < 3) throw std::runtime_error("give a model and some questions");
  auto builder = make(kiln_builder_free, kiln_builder_new, argv[1]);
  auto model = make(kiln_model_free, kiln_model_load, builder.get());

  std::vector<std::future<std::string>> answers;
  for (int i = 2; i < argc; i++) {
    answers.push_back(std::async(std::launch::async, ask, model.get(), argv[i]));
  }
  for (auto &answer : answers) std::cout << answer.get() << '\n';
} catch (const std::exception &error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
