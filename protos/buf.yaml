version: v2
lint:
  use:
    - STANDARD
  # Google chose these files' names.
  ignore:
    - google
  # Names of version 0.1.0, which cannot change. buf exempts whole files, so tests/test_protos.py
  # also checks that every violation in them is a released one.
  ignore_only:
    ENUM_VALUE_PREFIX:
      - plateful/v1/common.proto
      - plateful/v1/kiosk.proto
      - plateful/v1/technician.proto
    ENUM_ZERO_VALUE_SUFFIX:
      - plateful/v1/kiosk.proto
    RPC_REQUEST_RESPONSE_UNIQUE:
      - plateful/v1/kiosk.proto
      - plateful/v1/operator.proto
      - plateful/v1/technician.proto
    RPC_REQUEST_STANDARD_NAME:
      - plateful/v1/kiosk.proto
      - plateful/v1/operator.proto
      - plateful/v1/technician.proto
    RPC_RESPONSE_STANDARD_NAME:
      - plateful/v1/kiosk.proto
      - plateful/v1/operator.proto
      - plateful/v1/technician.proto
    SERVICE_SUFFIX:
      - plateful/v1/kiosk.proto
      - plateful/v1/operator.proto
      - plateful/v1/technician.proto
breaking:
  use:
    - FILE
  # Version 0.1.0 has neither option. tests/test_protos.py pins their values.
  except:
    - FILE_SAME_GO_PACKAGE
    - FILE_SAME_JAVA_PACKAGE
