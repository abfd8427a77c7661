#include "switches.hpp"

int main() { print_switches(); }
